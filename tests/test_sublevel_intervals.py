"""Sublevel intervals of functions whose minimum is attained on a flat piece."""

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx

import cvxkernel as ck
from cvxkernel.functions.compositions import find_sublevel_interval

LOSSES = {
    "linear": ck.epsilon_insensitive,
    "cubic": ck.generalized_insensitive.with_params(kappa=lambda t: t**3),
    "exponential": ck.generalized_insensitive.with_params(kappa=lambda t: cp.exp(t) - 1),
}


@pytest.mark.parametrize("eps", [0.1, 0.3, np.linspace(0.01, 1, 20)], ids=["0.1", "0.3", "rows"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_interval_at_the_infimum_is_the_whole_tube(name, eps):
    y = np.random.default_rng(0).normal(size=20)
    function = LOSSES[name].build_function(y.shape, y, eps=eps)
    for lower, upper in find_sublevel_interval(function, 0.0), function.find_sublevel_interval(0.0):
        assert lower == approx(y - eps, abs=1e-12) and upper == approx(y + eps, abs=1e-12)
    lower, upper = function.find_sublevel_interval(-1e-9)
    assert np.all(lower > upper)
