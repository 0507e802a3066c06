"""Data and models that several test files use."""

from functools import cache
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import pytest
from sklearn import datasets
from sklearn.preprocessing import scale

import cvxkernel as ck

HAS_ECOS = cp.ECOS in cp.installed_solvers()
needs_ecos = pytest.mark.skipif(not HAS_ECOS, reason="ECOS is not installed")
CONIC_SOLVERS = ["CLARABEL", *["ECOS"] * HAS_ECOS]
SOLVER_FORMS = [("NATIVE", None)] + [
    (solver, form) for solver in CONIC_SOLVERS for form in ("primal", "dual")
]
for_each_solver_form = pytest.mark.parametrize(
    "solver_form", SOLVER_FORMS, ids=lambda solver_form: f"{solver_form[0]}-{solver_form[1]}"
)


@cache
def load_cancer_sample(rows=60):
    X, y = datasets.load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))[:rows]
    return scale(X)[order], 2.0 * y[order] - 1


@cache
def load_diabetes_sample(rows=60):
    X, y = datasets.load_diabetes(return_X_y=True)
    return scale(X)[:rows], scale(y)[:rows]


def make_sine_dataset(rows, columns=3, seed=0, noise=0.3):
    """Points, noisy real targets, and their signs."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    y = np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] + noise * rng.normal(size=rows)
    return X, y, np.where(y > 0, 1.0, -1.0)


class Model(NamedTuple):
    problem: cp.Problem
    K: ck.Gram
    c: cp.Variable
    b: object
    z: cp.Expression


def build_model(X, y, loss=ck.hinge, kernel=None, lam=1.0, bias="free", weights=None, **params):
    """sum(loss) + lam/2 c'Kc. X may be a Gram; the bias is "free" or a number."""
    K = X if isinstance(X, ck.Gram) else ck.Gram(X, kernel or ck.RBF(0.1))
    c, b = cp.Variable(K.shape[0], name="c"), cp.Variable(name="b") if bias == "free" else bias
    z = K @ c + b if bias else K @ c
    terms = loss(z, y, **params)
    fit = cp.sum(terms) if weights is None else weights @ terms
    return Model(cp.Problem(cp.Minimize(fit + lam / 2 * ck.kernel_quad(c, K))), K, c, b, z)


def compute_reference_optimum(objective, constraints=()):
    """The value of a hand-written problem, by Clarabel at a tight tolerance."""
    problem = cp.Problem(objective, list(constraints))
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9)
    assert problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE)
    return problem.value


def factorize_psd(K):
    """F with K = F F'."""
    values, vectors = np.linalg.eigh(K)
    is_significant = values > 1e-13 * values.max()
    return vectors[:, is_significant] * np.sqrt(values[is_significant])


def solve_to_optimality(problem, solver_form=("NATIVE", None), **options):
    solution = ck.solve(problem, *solver_form, **options)
    assert solution.status == "optimal", solution
    return solution
