"""Time and memory as the size grows, and the startup latency."""

import io
import os
import subprocess
import sys
import tempfile

import cvxpy as cp
import numpy as np
from cases import (
    Dataset,
    build_problem,
    load_dataset,
    measure_peak_bytes,
    measure_time,
    print_header,
    print_row,
    run_benchmark,
)
from sklearn.svm import SVC

import cvxkernel as ck


def measure_time_and_memory(function):
    """Seconds, and from a second run the peak of the memory that Python and NumPy allocate."""
    seconds = measure_time(function, 0.3)[0]
    peak = measure_peak_bytes(function)
    return f"{seconds:.2g} s, {peak / 2**20:.0f} MB"


def measure_entry_points(data):
    problem, file, C = build_problem(data, 1.0), io.BytesIO(), cp.Parameter(pos=True)
    solution, svc = ck.solve(problem), SVC(gamma=data.gamma).fit(data.X, data.y)
    ck.save(solution, file)
    operations = {
        "declare": lambda: build_problem(data, 1.0),
        "dual": lambda: ck.dual(build_problem(data, 1.0)),
        "print": lambda: str(ck.dual(problem)),
        "solve": lambda: ck.solve(build_problem(data, 1.0)),
        "certify, whole point": lambda: ck.certify(problem, solution.c, solution.b, solution.P),
        "certify, c alone": lambda: ck.certify(problem, c=0.99 * solution.c),
        "regularity": lambda: ck.regularity(problem),
        "predict n rows": lambda: solution.predict(data.X),
        "path of 5": lambda: ck.path(build_problem(data, C), C, [0.1, 0.3, 1, 3, 10]),
        "audit": lambda: ck.audit(svc, data.X, data.y),
        "save": lambda: ck.save(solution, io.BytesIO()),
        "load": lambda: ck.load(file),
    }
    subsample = data._replace(X=data.X[::20], y=data.y[::20])
    operations["plain solve, n / 20"] = lambda: build_problem(subsample, 1.0).solve(
        solver=cp.CLARABEL
    )
    operations["cross_check, n / 20"] = lambda: ck.cross_check(build_problem(subsample, 1.0))
    return {name: measure_time_and_memory(function) for name, function in operations.items()}


def benchmark_entry_points(data_directory):
    sizes = (190, 1900, 19_000)
    columns = [
        measure_entry_points(load_dataset(data_directory, "magic", n, shuffle=True)) for n in sizes
    ]
    print_header("", *(f"n = {n}" for n in sizes))
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))


def run_in_subprocess(script, **environment):
    overrides = {"PYTHONPATH": os.path.dirname(__file__), **environment}
    subprocess.run([sys.executable, "-c", script], env=os.environ | overrides, check=True)


def benchmark_diamonds(data_directory):
    run_in_subprocess(f"""
from cases import *
data = load_dataset({str(data_directory)!r}, "diamonds", 53_940)
seconds, solution = measure_time(lambda: ck.solve(build_problem(data, 1.0)))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(f"All of diamonds: {{solution.status}}, {{seconds:.1f}} s, {{int(peak) / 2**20:.2f}} GB")
""")


def benchmark_large_row_counts(data_directory):
    print_header("rows", "linear kernel", "rank=500")
    for n in (125_000, 250_000, 500_000, 1_000_000):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(n, 20))
        y = np.sign(X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=n))
        data, cells = Dataset(X, y, 0.05, False), []
        for kernel, rank in (("linear", None), ("rbf", 500)):
            model = data._replace(kernel=kernel)
            seconds, status = measure_time(
                lambda: ck.solve(build_problem(model, 1.0, rank=rank)).status
            )
            cells.append(f"{seconds:.1f} s, {status}")
        print_row(n, *cells)


def benchmark_startup(data_directory):
    script = """
import time, cvxpy as cp, numpy as np
start = time.perf_counter()
import cvxkernel as ck
print(f"import: {time.perf_counter() - start:.3f} s after cvxpy's", end="; ")
X, c = np.random.default_rng(0).normal(size=(3000, 5)), cp.Variable(3000)
K, start = ck.Gram(X, ck.RBF()), time.perf_counter()
ck.solve(cp.Problem(cp.Minimize(cp.sum(ck.absolute(K @ c, X[:, 0])) + ck.kernel_quad(c, K))))
print(f"first large solve: {time.perf_counter() - start:.1f} s")
"""
    with tempfile.TemporaryDirectory() as cache:
        for state in ("Nothing compiled", "From the cache"):
            print(state, end=". ", flush=True)
            run_in_subprocess(script, NUMBA_CACHE_DIR=cache)


if __name__ == "__main__":
    run_benchmark(
        __doc__,
        {
            "entry_points": benchmark_entry_points,
            "diamonds": benchmark_diamonds,
            "million": benchmark_large_row_counts,
            "starting": benchmark_startup,
        },
    )
