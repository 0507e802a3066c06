"""Seeded conic problems with a known optimum or status, hidden by changes of variables.

Each is built around its answer: complementary slacks and multipliers, a Farkas ray, or a direction
of descent. Claims are judged in the coordinates in which it was built, where all data are near 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import sympy
from sympy.solvers.simplex import UnboundedLPError, lpmin

import cvxkernel as ck

EPS = np.finfo(float).eps
KINDS = "LP", "QP", "SOCP", "SDP", "exponential"
MARGIN = 20  # times the tolerance or the rounding error, before a claim counts as false


class Cone(NamedTuple):
    """`slack` and `multiplier` are complementary; the other two are interior points."""

    slack: np.ndarray
    multiplier: np.ndarray
    inner: np.ndarray
    dual_inner: np.ndarray
    constrain: Callable
    measure_violation: Callable


def make_orthant(rng):
    size, is_active = rng.uniform(0.3, 2, 2), rng.random() < 0.5
    slack, multiplier = size[:1] * (not is_active), size[1:] * (is_active and rng.random() < 0.9)
    return Cone(slack, multiplier, size[:1], size[1:], lambda z: z >= 0, lambda z: -z[0])


def make_equality(rng):
    zero, multiplier = np.zeros(1), rng.normal(size=1)
    return Cone(zero, multiplier, zero, multiplier, lambda z: z == 0, lambda z: abs(z[0]))


def make_second_order_cone(rng):
    tail = rng.normal(size=rng.integers(2, 5))
    slack, multiplier = (np.append(np.linalg.norm(tail), side * tail) for side in (1, -1))
    inner = slack + np.eye(slack.size)[0]
    slack, multiplier = [(slack, multiplier), (inner, 0 * inner), (0 * inner, inner)][
        rng.choice(3, p=[0.6, 0.3, 0.1])
    ]
    return Cone(
        slack,
        multiplier,
        inner,
        inner,
        lambda z: cp.SOC(z[0], z[1:]),
        lambda z: np.linalg.norm(z[1:]) - z[0],
    )


def make_semidefinite_cone(rng):
    order = rng.integers(2, 5)
    vectors, values = np.linalg.qr(rng.normal(size=(order, order)))[0], rng.uniform(0.3, 2, order)
    in_slack = np.arange(order) < rng.integers(1, order + 1)
    upper = np.triu_indices(order)
    weights = np.where(upper[0] == upper[1], 1.0, 2.0)
    positions = np.zeros((order, order), int)
    positions[upper] = positions.T[upper] = np.arange(weights.size)
    slack, multiplier, inner = (
        (vectors * v @ vectors.T)[upper] for v in (values * in_slack, values * ~in_slack, values)
    )
    return Cone(
        slack, weights * multiplier, inner, weights * inner,
        lambda z: cp.reshape(z[positions.ravel()], (order, order), "F") >> 0,
        lambda z: -np.linalg.eigvalsh(z[positions])[0],
    )  # fmt: skip


def make_exponential_cone(rng):
    ratio, y, weight = rng.normal(), *rng.uniform(0.3, 2, 2)
    slack = y * np.array([ratio, 1, np.exp(ratio)])
    multiplier = weight * np.array([-1, ratio - 1, np.exp(-ratio)])
    inner, dual_inner = slack + np.eye(3)[2], multiplier + np.eye(3)[2]
    slack, multiplier = (slack, multiplier) if rng.random() < 0.7 else (inner, 0 * inner)

    def measure_violation(z):
        x, y, top = z[0], max(z[1], 1e-300), max(z[2], 1e-300)
        with np.errstate(all="ignore"):
            return max(-z[1], -z[2], min(y * np.exp(x / y) - top, x - y * np.log(top / y)))

    return Cone(
        slack,
        multiplier,
        inner,
        dual_inner,
        lambda z: cp.ExpCone(z[0], z[1], z[2]),
        measure_violation,
    )


CURVED = {
    "SOCP": make_second_order_cone,
    "SDP": make_semidefinite_cone,
    "exponential": make_exponential_cone,
}


@dataclass
class Case:
    """The user's variable is x = units * (u + shift), for the u in which the problem was built."""

    description: str
    problem: cp.Problem
    x: cp.Variable
    status: str
    optimum: np.ndarray
    value: float
    value_scale: float
    value_rounding: float
    row_rounding: float
    hide: Callable
    measure_excess: Callable
    measure_violation: Callable


def make_case(seed):
    rng = np.random.default_rng(seed)
    kind, n = KINDS[seed % len(KINDS)], int(rng.integers(2, 9))
    status = rng.choice(["optimal", "infeasible", "unbounded"], p=[0.7, 0.15, 0.15])
    cones = [make_orthant(rng) for _ in range(rng.integers(2, 2 * n + 2))]
    cones += [make_equality(rng) for _ in range(rng.integers(0, n // 2 + 1))]
    cones += [CURVED[kind](rng) for _ in range(rng.integers(1, 4) * (kind in CURVED))]
    ends = np.cumsum([cone.slack.size for cone in cones])
    spans = [slice(end - cone.slack.size, end) for cone, end in zip(cones, ends, strict=True)]
    slack, p, inner, ray = (np.concatenate(field) for field in list(zip(*cones, strict=True))[:4])
    A = rng.normal(size=(slack.size, n)) * (rng.random((slack.size, n)) < rng.choice([0.6, 1.0]))
    F = rng.normal(size=(rng.integers(1, n + 2), n)) * (kind == "QP")
    u, target, hidden = rng.normal(size=n), rng.normal(size=len(F)) * (kind == "QP"), []

    if rng.random() < 0.3:  # the first two rows are nearly parallel, or nearly opposite
        angle, side = 10 ** rng.uniform(-10, -2), rng.choice([-1, 1])
        A[1] = side * A[0] + angle * rng.normal(size=n)
        if side < 0 and rng.random() < 0.5:
            slack[:2], p[:2] = 0.0, 1 / angle
        hidden.append(f"angle {angle:.0e}")
    if status == "infeasible":
        A -= np.outer(ray, ray @ A) / (ray @ ray)
        slack = slack - ray * (ray @ slack + 10 ** rng.uniform(-3, 0)) / (ray @ ray)
    if status == "unbounded":
        direction = rng.normal(size=n)
        direction /= np.linalg.norm(direction)
        A += np.outer(inner - A @ direction, direction)
        F -= np.outer(F @ direction, direction)
        slack, p = inner, 0 * p
    b = slack - A @ u
    q = A.T @ p - 2 * F.T @ (F @ u - target)
    if status == "unbounded":
        q = rng.normal(size=n)
        q -= direction * (q @ direction + 10 ** rng.uniform(-3, 0))

    def draw_factors(size, probability, name):
        if rng.random() > probability:
            return np.ones(size)
        hidden.append(name)
        spread = rng.uniform(0, 10)
        return 10 ** rng.uniform(-spread, spread, size)

    units, weights = draw_factors(n, 0.5, "columns"), draw_factors(len(cones), 0.5, "rows")
    (factor,), shift = draw_factors(1, 0.5, "objective"), np.zeros(n)
    if rng.random() < 0.5:
        shift = 10 ** rng.uniform(0, 9) * rng.uniform(-1, 1, n)
        hidden.append(f"shift {np.abs(shift).max():.0e}")
    x, is_expanded = cp.Variable(n), rng.random() < 0.5

    def compose(matrix, offset):
        if is_expanded:
            return matrix / units @ x + (offset - matrix @ shift)
        return matrix / units @ (x - units * shift) + offset

    def evaluate(u):
        return q @ u + np.sum((F @ u - target) ** 2)

    constant = q @ shift * (rng.random() < 0.5)
    cost = factor * q / units @ x + factor * (constant - q @ shift)
    if kind == "QP":
        cost += factor * cp.sum_squares(compose(F, -target))
    triples = zip(cones, weights, spans, strict=True)
    constraints = [cone.constrain(compose(w * A[rows], w * b[rows])) for cone, w, rows in triples]
    extent = np.abs(u) + np.abs(shift) + 1
    slopes = np.abs(q) + 2 * np.abs(F @ u - target) @ np.abs(F)
    value, value_scale = (
        factor * (evaluate(u) + constant),
        factor * (slopes @ (np.abs(u) + 1) + np.sum(F**2)),
    )
    # If all rows can be 0 at once and nothing is curved, other units would give the same problem.
    # The documented scale, a step of 1 in x, is then the only one that the problem determines.
    if not F.any() and np.linalg.matrix_rank(A) == len(A):
        value_scale = max(value_scale, min(factor * np.abs(q) @ (1 / units), abs(value)))

    def reveal(x):
        return x / units - shift

    def measure_violation(x):
        z = A @ reveal(x) + b
        return max(cone.measure_violation(z[rows]) for cone, rows in zip(cones, spans, strict=True))

    return Case(
        f"seed {seed}: {status} {kind}, {', '.join(hidden) or 'plain'}",
        cp.Problem(cp.Minimize(cost), constraints),
        x,
        status,
        u,
        value,
        value_scale,
        factor * EPS * (np.abs(p) @ (np.abs(A) @ extent + np.abs(b)) + slopes @ extent),
        EPS * np.max(np.abs(A) @ extent),
        lambda u: units * (u + shift),
        lambda x: factor * (evaluate(reveal(x)) - evaluate(u)),
        measure_violation,
    )


def compute_allowed_error(case, tol):
    return MARGIN * (tol * case.value_scale + case.value_rounding)


def check_certificate(case, certificate, x=None):
    """The false claims of a certificate for the point x."""
    allowed = compute_allowed_error(case, certificate.tol)
    # Rounding its data can bound such a problem, but only at about 1 / EPS times its scale.
    if case.status == "unbounded" and certificate.dual > -1e-3 * case.value_scale / EPS:
        yield "a bound on an unbounded problem"
    if case.status == "optimal" and certificate.dual > case.value + MARGIN * (
        case.value_rounding + certificate.rounding
    ):
        yield f"the bound {certificate.dual:.12g} exceeds the optimum {case.value:.12g}"
    if not certificate.ok:
        return
    if case.status != "optimal":
        yield f"a certified point of an {case.status} problem"
    elif abs(certificate.primal - case.value) > allowed:
        yield f"the certified value {certificate.primal:.12g} is not {case.value:.12g}"
    elif x is not None and abs(case.measure_excess(x)) > allowed:
        yield f"a certified point with an excess of {case.measure_excess(x):.1e}"
    elif x is not None and case.measure_violation(x) > MARGIN * (
        10 * certificate.tol + case.row_rounding
    ):
        yield f"a certified point with a violation of {case.measure_violation(x):.1e}"


def is_unbounded_as_stored(case):
    """Whether rounding a linear program's data has made it unbounded, in rational arithmetic."""
    if not case.problem.is_lp():
        return False
    data = case.problem.get_problem_data(cp.CLARABEL)[0]
    A, b, q = (
        sympy.Matrix(np.vectorize(sympy.Rational)(x))
        for x in (data["A"].toarray(), data["b"], data["c"])
    )
    x = sympy.Matrix(sympy.symbols(f"x:{len(q)}"))
    rows = [sympy.Eq(z, 0) if k < data["dims"].zero else z <= 0 for k, z in enumerate(A * x - b)]
    try:
        lpmin(q.dot(x), rows)
    except UnboundedLPError:
        return True
    return False


def check_solve(case):
    """The status, and the false claims."""
    try:
        solution = ck.solve(case.problem)
    except cp.SolverError:
        return "solver_error", []
    claims = []
    if solution.status in ("infeasible", "unbounded") and solution.status != case.status:
        is_right = solution.status == "unbounded" and is_unbounded_as_stored(case)
        claims += [] if is_right else [f"solve says {solution.status}"]
    if solution.certificate is not None:
        claims += check_certificate(case, solution.certificate, solution.values[case.x])
    return solution.status, claims


def make_perturbed_point(case, seed):
    rng = np.random.default_rng(seed)
    return case.hide(case.optimum + 10 ** rng.uniform(-6, 0) * rng.normal(size=case.optimum.size))


def check_certify(case, seed):
    """Whether the constructed optimum is certified, and the false claims at it and near it."""
    points = case.hide(case.optimum), make_perturbed_point(case, seed)
    certificates = [ck.certify(case.problem, values={case.x: x}) for x in points]
    pairs = zip(certificates, points, strict=True)
    return certificates[0].ok, [claim for pair in pairs for claim in check_certificate(case, *pair)]


def is_optimum_moved(case, report):
    """Whether rounding the case's data has moved its optimum from the constructed one."""
    certificates = [row.certificate for row in report.rows if row.certificate]
    if not certificates:
        return is_unbounded_as_stored(case)
    return any(
        report.tol * k.scale < abs(k.primal - case.value) <= MARGIN * case.value_rounding
        for k in certificates
    )


def check_cross_check(case):
    """Whether the report is ok, and the false claims of its rows."""
    candidates = {"optimum": {"values": {case.x: case.hide(case.optimum)}}}
    report = ck.cross_check(
        case.problem, candidates=candidates if case.status == "optimal" else None
    )
    claims = []
    for row in report.rows:
        reported = row.reported.removesuffix("_inaccurate")
        if row.certificate is not None:
            claims += [f"{row.label}: {text}" for text in check_certificate(case, row.certificate)]
        if row.status == "certified" and row.certificate is None and reported != case.status:
            is_right = reported == "unbounded" and is_unbounded_as_stored(case)
            claims += [] if is_right else [f"{row.label} is certified as {reported}"]
        if (
            row.status == "refuted"
            and reported == case.status
            and not is_optimum_moved(case, report)
        ):
            is_right = (
                row.certificate is None
                or row.solver == "optimum"
                or (
                    max(c.residual for c in row.certificate.conditions if "feasibility" in c.name)
                    <= report.tol
                    and max(
                        abs(v - case.value) for v in (row.certificate.primal, row.certificate.dual)
                    )
                    <= 1e-9 * case.value_scale
                )
            )
            claims += [f"{row.label} is right, but refuted: {row.reason}"] * bool(is_right)
    return report.ok, claims
