"""Properties of the numerical function objects that the solvers rely on."""

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx

import cvxkernel as ck
from cvxkernel.errors import NotConvexError
from cvxkernel.functions.compositions import Composition
from cvxkernel.functions.vector import AxisAtomFunction, ConeIndicator


def test_axis_atom_function_stores_no_user_objects():
    x = cp.Variable((2, 3))
    function = AxisAtomFunction(cp.norm(2 * x + 1, 2, axis=0), 0.5)
    assert x.id not in {variable.id for variable in function.atom.variables()}
    z = np.arange(6.0)
    assert function.evaluate(z) == approx(0.5 * np.linalg.norm(z.reshape(3, 2), axis=1).sum())


def test_cone_indicator_stores_no_user_objects():
    x, exponent = cp.Variable(3), cp.Parameter(value=0.3)
    stored = ConeIndicator(cp.PowCone3D(x[0], x[1], x[2], exponent)).constraint
    assert x.id not in {variable.id for variable in stored.variables()}
    exponent.value = 0.6
    assert stored.alpha.value == approx(0.3)


def test_user_loss_is_validated_whatever_its_module_is_named():
    def concave(z, y):
        return -cp.abs(z - y)

    concave.__module__ = "cvxkernel.losses_extra"
    with pytest.raises(NotConvexError):
        ck.loss(concave)(cp.Variable(2), [0.0, 1.0])


def test_row_subset_reuses_the_breakpoints(monkeypatch):
    loss = ck.loss(lambda z, y: cp.pos(cp.exp(z) - y))
    function = loss.build_function((3,), [1.0, 2.0, 3.0])
    assert function.breakpoints
    monkeypatch.setattr(Composition, "list_kinks", lambda _: pytest.fail("kinks were recomputed"))
    subset = function.select_rows(np.array([1, 2]))
    assert any(points == approx(np.log([2.0, 3.0])) for points in subset.breakpoints)
