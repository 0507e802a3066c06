"""ck.solve compared with hand-written cvxpy, scikit-learn's SVC and KernelRidge, loss by loss."""

import cvxpy as cp
import numpy as np
from cases import (
    Dataset,
    build_problem,
    load_dataset,
    measure_time,
    print_header,
    print_row,
    run_benchmark,
)
from sklearn.datasets import make_moons
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import cvxkernel as ck


def reference_hinge(z, y):
    return cp.pos(1 - cp.multiply(y, z))


def reference_insensitive(z, y):
    return cp.pos(cp.abs(z - y) - 0.1)


def asymmetric(z, y):
    return cp.huber(cp.pos(z - y), 0.5) + 2 * cp.pos(y - z)


# name: (data set, cvxkernel loss, definition in plain cvxpy)
LOSSES = {
    "hinge": ("phoneme", ck.hinge, reference_hinge),
    "hinge, u = 1.5": (
        "phoneme",
        ck.generalized_hinge.with_params(u=1.5),
        lambda z, y: reference_hinge(z, y) ** 1.5,
    ),
    "hinge, u = 2": ("phoneme", ck.generalized_hinge, lambda z, y: reference_hinge(z, y) ** 2),
    "logistic": ("phoneme", ck.logistic, lambda z, y: cp.logistic(-cp.multiply(y, z))),
    "Vapnik": ("deliveries", ck.epsilon_insensitive, reference_insensitive),
    "kappa = t^2": (
        "deliveries",
        ck.generalized_insensitive.with_params(kappa=cp.square),
        lambda z, y: reference_insensitive(z, y) ** 2,
    ),
    "beta = exp": (
        "deliveries",
        ck.svr_loss.with_params(beta=cp.exp),
        lambda z, y: cp.exp(cp.abs(z - y) - 0.1),
    ),
    "extended": ("deliveries", ck.extended_loss.with_params(eps=0.5), None),
    "pinball": (
        "deliveries",
        ck.pinball.with_params(tau=0.8),
        lambda z, y: cp.maximum(0.8 * (y - z), 0.2 * (z - y)),
    ),
    "a user's": ("deliveries", ck.loss(asymmetric), asymmetric),
}


def build_conjugate(name, P, y):
    """The sum of the loss's conjugates at P, and the constraints of their domain."""
    a, magnitudes, t = -cp.multiply(y, P), cp.norm1(P), cp.Variable(y.size)
    return {
        "hinge": (-cp.sum(a), [a >= 0, a <= 1]),
        "hinge, u = 1.5": (cp.sum(0.5 * (a / 1.5) ** 3 - a), [a >= 0]),
        "hinge, u = 2": (cp.sum_squares(P) / 4 - cp.sum(a), [a >= 0]),
        "logistic": (-cp.sum(cp.entr(a) + cp.entr(1 - a)), []),
        "Vapnik": (y @ P + 0.1 * magnitudes, [P >= -1, P <= 1]),
        "kappa = t^2": (y @ P + 0.1 * magnitudes + cp.sum_squares(P) / 4, []),
        "beta = exp": (y @ P - cp.sum(cp.entr(t) + 0.9 * t), [cp.abs(P) <= t]),
        "extended": (y @ P + 0.5 * magnitudes, []),
        "pinball": (y @ P, [P >= -0.8, P <= 0.2]),
        "a user's": (y @ P + cp.sum_squares(cp.pos(P)) / 4, [P >= -2, P <= 1]),
    }[name]


def solve_by_clarabel(problem, time_limit=np.inf):
    """The optimum, or NaN."""
    try:
        problem.solve(solver=cp.CLARABEL, time_limit=time_limit)
    except cp.SolverError:
        return np.nan
    return problem.value if problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE) else np.nan


def solve_reference_dual(data, name):
    K, P = rbf_kernel(data.X, gamma=data.gamma), cp.Variable(len(data.y))
    cost, constraints = build_conjugate(name, P, data.y)
    objective = cp.Minimize(cost + cp.quad_form(P, cp.psd_wrap(K)) / 2)
    return -solve_by_clarabel(cp.Problem(objective, [*constraints, cp.sum(P) == 0]))


def solve_reference(data, loss, C=1.0, time_limit=np.inf):
    K, c = rbf_kernel(data.X, gamma=data.gamma), cp.Variable(len(data.y))
    z, penalty = K @ c + cp.Variable(), cp.quad_form(c, cp.psd_wrap(K)) / 2
    if loss is None:
        problem = cp.Problem(cp.Minimize(penalty), [cp.abs(z - data.y) <= 0.5])
    else:
        problem = cp.Problem(cp.Minimize(C * cp.sum(loss(z, data.y)) + penalty))
    return solve_by_clarabel(problem, time_limit)


def measure_native_solve(data, loss, tol=1e-8, **model):
    seconds, solution = measure_time(
        lambda: ck.solve(build_problem(data, 1.0, loss, **model), tol=tol)
    )
    if solution.status != cp.OPTIMAL:
        raise SystemExit(f"Not certified: {solution}")
    return seconds, solution.value


def benchmark_against_cvxpy(data_directory, rows):
    print_header(f"loss, n = {rows}", "faster form", "cvxpy", "ours", "ratio", "values differ by")
    for name, (source, loss, definition) in LOSSES.items():
        data = load_dataset(data_directory, source, rows, shuffle=True)
        dual = measure_time(lambda: solve_reference_dual(data, name))
        time_limit = dual[0] if np.isfinite(dual[1]) else np.inf
        primal = measure_time(lambda: solve_reference(data, definition, time_limit=time_limit))
        results = [(*primal, "primal"), (*dual, "dual")]
        reference_seconds, reference, form = min(x for x in results if np.isfinite(x[1]))
        seconds, value = measure_native_solve(data, loss)
        print_row(
            name,
            form,
            reference_seconds,
            seconds,
            reference_seconds / seconds,
            f"{abs(reference / value - 1):.0e}",
        )


def benchmark_conic_solves(data_directory):
    """cvxkernel atoms on Clarabel, by problem.solve and ck.solve, against plain cvxpy."""
    print_header("n = 1000", "by hand", "plain solve", "ratio", "ck.solve", "speed-up")
    datasets = {
        name: load_dataset(data_directory, name, 1000, shuffle=True)
        for name in ("phoneme", "spambase")
    }
    X, y = make_moons(1000, noise=0.25, random_state=0)
    for name, data in (datasets | {"two moons": Dataset(X, 2.0 * y - 1, 0.5, False)}).items():
        reference_seconds, value = measure_time(
            lambda: solve_reference(data, reference_hinge, 10.0), 6
        )
        plain_seconds, plain_value = measure_time(
            lambda: build_problem(data, 10.0).solve(solver=cp.CLARABEL), 6
        )
        seconds, solution = measure_time(
            lambda: ck.solve(build_problem(data, 10.0), cp.CLARABEL), 3
        )
        if not np.allclose([value, plain_value], solution.value, rtol=1e-6):
            raise SystemExit(f"The values differ: {value}, {plain_value}, {solution.value}")
        print_row(
            name,
            reference_seconds,
            plain_seconds,
            plain_seconds / reference_seconds,
            seconds,
            reference_seconds / seconds,
        )


def benchmark_custom_losses(data_directory):
    for name, (source, loss, definition) in LOSSES.items():
        if definition is not None and loss.name != "asymmetric":
            data = load_dataset(data_directory, source, 5000, shuffle=True)
            ratio = (
                measure_native_solve(data, ck.loss(definition), 1e-6)[0]
                / measure_native_solve(data, loss, 1e-6)[0]
            )
            print(f"A user's own {name} takes {ratio:.2f} times as long as the built-in one.")


def benchmark_smooth_losses(data_directory):
    for source in ("magic", "letter", "adult"):
        data = load_dataset(data_directory, source, 20_000)
        reference_seconds = measure_time(
            lambda: SVC(gamma=data.gamma, cache_size=4000).fit(data.X, data.y)
        )[0]
        times = [
            f"{name} {measure_native_solve(data, LOSSES[name][1], 1e-6)[0]:.2f} s"
            for name in ("logistic", "hinge, u = 1.5")
        ]
        print(
            f"{source}, n = {len(data.y)}: SVC {reference_seconds:.2f} s; {'; '.join(times)}",
            flush=True,
        )


def benchmark_ridge(data_directory):
    for source in ("deliveries", "diamonds"):
        data = load_dataset(data_directory, source, 10_000, shuffle=True)
        reference_seconds = measure_time(
            lambda: KernelRidge(kernel="rbf", gamma=data.gamma).fit(data.X, data.y)
        )[0]
        seconds = measure_native_solve(data, ck.squared, bias=False)[0]
        print(
            f"{source}, n = 10000: KernelRidge {reference_seconds:.2f} s, ours {seconds:.2f} s",
            flush=True,
        )


PARTS = {
    "small": lambda data_directory: benchmark_against_cvxpy(data_directory, 100),
    "large": lambda data_directory: benchmark_against_cvxpy(data_directory, 2000),
    "conic": benchmark_conic_solves,
    "spellings": benchmark_custom_losses,
    "smooth": benchmark_smooth_losses,
    "ridge": benchmark_ridge,
}

if __name__ == "__main__":
    run_benchmark(__doc__, PARTS)
