"""Generating a dual, solving it compared with one written by hand, and proxes."""

import cvxpy as cp
import numpy as np
from cases import build_problem, load_dataset, measure_time, print_header, print_row, run_benchmark
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck

rng = np.random.default_rng(0)


def make_problem_builders(size):
    """Each makes a new problem with `size` terms: as one vector, or written one by one."""
    A, b, x = rng.normal(size=(size, 20)), rng.normal(size=size), cp.Variable(20)
    return {
        "Huber lasso": lambda: (cp.sum(cp.huber(A @ x - b)) + cp.norm1(x), []),
        "linear SVM": lambda: (cp.sum(ck.hinge(A @ x, np.sign(b))) + cp.sum_squares(x), []),
        "linear program": lambda: (A[0] @ x, [A @ x <= b**2]),
        "terms in a loop": lambda: (cp.sum([cp.abs(A[i] @ x - b[i]) for i in range(size)]), []),
        "norms in a loop": lambda: (cp.sum([cp.norm(x - A[i]) for i in range(size)]), []),
        "constraints in a loop": lambda: (A[0] @ x, [A[i] @ x <= 1 for i in range(size)]),
    }


def benchmark_dual_generation(data_directory):
    print_header("problem", "terms", "cvxpy compiles (P)", "ck.dual", "ratio")
    for size in (100, 10_000):
        for name, build_parts in make_problem_builders(size).items():

            def measure_on_new_problems(function):
                parts = [
                    build_parts() for _ in range(5 if size == 100 or "loop" not in name else 1)
                ]
                problems = [
                    cp.Problem(cp.Minimize(cost), constraints) for cost, constraints in parts
                ]
                return measure_time(lambda: function(problems.pop()), max_runs=len(problems))[0]

            reference_seconds = measure_on_new_problems(
                lambda problem: problem.get_problem_data(cp.CLARABEL)
            )
            seconds = measure_on_new_problems(ck.dual)
            print_row(name, size, reference_seconds, seconds, seconds / reference_seconds)


def benchmark_dual_solves(data_directory):
    """Summed over four samples: rounding alone changes Clarabel's iterations by up to half."""
    print_header("dual", "by hand", "generated", "ratio")
    runs = [dict(measure_dual_solves(data_directory, n)) for n in (450, 500, 550, 600)]
    for name in runs[0]:
        reference_seconds, seconds = map(float, np.sum([times[name] for times in runs], axis=0))
        print_row(name, reference_seconds, seconds, seconds / reference_seconds)


def measure_dual_solves(data_directory, n):
    labels, values = (
        load_dataset(data_directory, name, n, shuffle=True) for name in ("phoneme", "concrete")
    )
    P, A, b = cp.Variable(n), rng.normal(size=(n, 200)), values.y
    signed, x = cp.multiply(labels.y, P), cp.Variable(200)

    def build_kernel_case(data, loss, cost, constraints):
        quadratic = cp.quad_form(P, cp.psd_wrap(rbf_kernel(data.X, gamma=data.gamma))) / 2
        return (
            lambda: build_problem(data, 1.0, loss),
            cost + quadratic,
            [*constraints, cp.sum(P) == 0],
        )

    for name, (primal, cost, constraints) in {
        "hinge": build_kernel_case(labels, ck.hinge, cp.sum(signed), [signed >= -1, signed <= 0]),
        "logistic": build_kernel_case(
            labels, ck.logistic, -cp.sum(cp.entr(-signed) + cp.entr(1 + signed)), []
        ),
        "Vapnik": build_kernel_case(
            values, ck.epsilon_insensitive, b @ P + 0.1 * cp.norm1(P), [P >= -1, P <= 1]
        ),
        "lasso": (
            lambda: cp.Problem(cp.Minimize(cp.sum_squares(A @ x - b) / 2 + 9 * cp.norm1(x))),
            cp.sum_squares(P) / 2 + b @ P,
            [A.T @ P <= 9, A.T @ P >= -9],
        ),
    }.items():
        reference_seconds, value = measure_time(
            lambda: cp.Problem(cp.Maximize(-cost), constraints).solve(cp.CLARABEL), 1
        )
        seconds, generated_value = measure_time(lambda: ck.dual(primal()).solve(cp.CLARABEL), 1)
        if abs(generated_value / value - 1) > 1e-6:
            raise SystemExit(f"The values of {name} differ: {value}, {generated_value}")
        yield name, (reference_seconds, seconds)


def benchmark_elementwise_operations(data_directory):
    print_header("a million samples", "value", "slopes", "conjugate", "prox")
    z, real = rng.normal(size=(2, 10**6))
    for loss in [
        ck.hinge,
        ck.epsilon_insensitive,
        ck.logistic,
        ck.generalized_hinge.with_params(u=1.5),
        ck.svr_loss.with_params(beta=cp.exp),
        ck.loss(lambda z, y: cp.logistic(2 * (z - y)) - (z - y) + cp.abs(z - y) ** 1.3),
    ]:
        y = np.sign(real) if loss.targets == "labels" else real
        p = loss.subdifferential(z, y)[1]
        operations = [
            lambda: loss(z, y).value,
            lambda: loss.subdifferential(z, y),
            lambda: loss.conjugate(p, y).value,
            lambda: loss.prox(z, y),
        ]
        print_row(loss, *(measure_time(function, 1)[0] for function in operations))


if __name__ == "__main__":
    run_benchmark(
        __doc__,
        {
            "generating": benchmark_dual_generation,
            "solving": benchmark_dual_solves,
            "million": benchmark_elementwise_operations,
        },
    )
