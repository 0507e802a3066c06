"""The gallery's models against hand-written cvxpy on Clarabel, and at 10,000 rows."""

import argparse
import sys
import time
import warnings
from pathlib import Path

import cvxpy as cp
from cases import compute_geometric_mean, load_dataset, measure_peak_bytes, print_header, print_row

import cvxkernel as ck

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import model_families as families

REGRESSION_FAMILIES = {
    "multinomial", "crammer_singer", "noncrossing_quantiles", "coupled_tasks", "multi_output_svr",
}  # fmt: skip


def load_case(directory, name, row_count):
    dataset_name = "diamonds" if name in REGRESSION_FAMILIES or name == "cox" else "magic"
    X, y, gamma, *_ = load_dataset(directory, dataset_name, row_count, shuffle=True)
    return families.Case(X, y, y, gamma)


def time_library(builder, case, repeat_count=1, tol=1e-8):
    """The least time to solve a newly declared problem, and the solution."""
    times = []
    for _ in range(repeat_count):
        problem, start = builder(families.LibraryToolkit(), case), time.perf_counter()
        solution = ck.solve(problem, tol=tol)
        times.append(time.perf_counter() - start)
    return min(times), solution


def time_clarabel(builder, toolkit, case, time_limit):
    """The time, and the optimum or None."""
    problem, start = builder(toolkit, case), time.perf_counter()
    try:
        problem.solve(cp.CLARABEL, time_limit=time_limit)
    except cp.SolverError:
        return time.perf_counter() - start, None
    return time.perf_counter() - start, problem.value if problem.status == cp.OPTIMAL else None


def format_difference(solution, expected):
    return "unsolved" if expected is None else f"{abs(solution.value / expected - 1):.0e}"


def compare_speed(options):
    """Where Clarabel fails or reaches its limit, the ratio is a lower bound."""
    print_header("model", "solver", "status", "seconds", "cvxpy", "ratio", "difference")
    ratios = []
    for name in options.models:
        builder = families.NATIVE_FAMILIES[name]
        case = load_case(options.data, name, options.rows or (150 if options.quick else 1000))
        seconds, solution = time_library(builder, case, repeat_count=3)
        baseline, expected = time_clarabel(
            builder, families.ArrayToolkit(), case, options.time_limit
        )
        if expected is None:
            expected = time_clarabel(builder, families.FactorToolkit(), case, options.time_limit)[1]
        ratios.append(baseline / seconds)
        outcome = solution.solver, solution.status, seconds, baseline, ratios[-1]
        print_row(name, *outcome, format_difference(solution, expected))
    print(f"Geometric mean {compute_geometric_mean(ratios):.3g}, minimum {min(ratios):.3g}")


def build_hinge(kit, case):
    f, penalty = families.declare_model(kit, case)
    return families.make_problem(cp.sum(kit.hinge(f, case.labels)) + penalty)


def measure_scale(options):
    row_count = options.rows or (1500 if options.quick else 10_000)
    case = load_case(options.data, "hinge", row_count)
    hinge_seconds = time_library(build_hinge, case, repeat_count=3, tol=1e-6)[0]
    print(f"A hinge fit of {row_count} rows takes {hinge_seconds:.3g} s.")
    print_header("model", "solver", "status", "seconds", "hinge fits per function", "peak GB")
    for name in options.models:
        builder, case = families.NATIVE_FAMILIES[name], load_case(options.data, name, row_count)
        seconds, solution = time_library(builder, case, tol=1e-6)
        count = solution.standard[0].gram.n // row_count if solution.standard else 1
        peak = measure_peak_bytes(lambda: time_library(builder, case, tol=1e-6)) / 2**30
        ratio = seconds / hinge_seconds / count
        print_row(name, solution.solver, solution.status, seconds, ratio, peak)


def compare_conic(options):
    print_header("model", "status", "seconds", "hand-written", "difference")
    for name, builder, toolkit, row_count in [
        ("sparse_coefficients", families.declare_sparse_model, families.ArrayToolkit(), 1000),
        ("cox", families.declare_cox_model, families.FactorToolkit(), 200),
    ]:
        row_count = options.rows or (row_count // 3 if options.quick else row_count)
        case = load_case(options.data, name, row_count)
        seconds, solution = time_library(builder, case)
        baseline, expected = time_clarabel(builder, toolkit, case, options.time_limit)
        print_row(name, solution.status, seconds, baseline, format_difference(solution, expected))


def main():
    parts = {"speed": compare_speed, "scale": measure_scale, "conic": compare_conic}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with NAME.svm.gz for each data set")
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of {list(parts)}")
    parser.add_argument("--models", nargs="+", default=list(families.NATIVE_FAMILIES))
    parser.add_argument("--quick", action="store_true", help="fewer rows in every part")
    parser.add_argument("--rows", type=int, help="the number of rows in every part")
    parser.add_argument("--time-limit", type=float, default=120.0, help="seconds for Clarabel")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    time_library(build_hinge, load_case(options.data, "hinge", 600))  # loads the compiled loops
    for part in options.parts:
        parts[part](options)
        print()


if __name__ == "__main__":
    main()
