"""DCP forms of convex functions whose usual formulas the DCP rules refuse."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel.errors import NotConvexError
from cvxkernel.functions.atoms import ExactPower
from cvxkernel.functions.expression_utils import are_structurally_equal, expand_addends

# Each formula, in an affine r, and its DCP form.
DCP_FORMS = {
    "sqrt(r^2 + d^2)": "cp.norm(cp.vstack([r, d * np.ones(len(y))]), 2, axis=0)",
    "log(cosh(r))": "cp.logistic(2 * r) - r - np.log(2)",
    "cosh(r)": "(cp.exp(r) + cp.exp(-r)) / 2",
    "log(1 + exp(r))": "cp.logistic(r)",
    "log(exp(r) + exp(s))": "cp.log_sum_exp(cp.vstack([r, s]), axis=0)",
    "r log(r)": "-cp.entr(r)",
    "|r| - log(1 + |r|)": (
        "ck.generalized_insensitive(r, 0 * y, kappa=lambda t: t - cp.log1p(t), eps=0)"
    ),
    "r r": "cp.square(r)",
    "1 / r": "cp.inv_pos(r)",
}
# Functions that cvxpy lacks, by their names in NumPy.
_MISSING_ATOMS = {
    "cosh": ["log(cosh(r))", "cosh(r)"],
    "hypot": ["sqrt(r^2 + d^2)"],
    "logaddexp": ["log(exp(r) + exp(s))"],
}


def suggest_dcp_form(expression: cp.Expression) -> str:
    """A sentence for each refused part that has a DCP form, each with a leading space."""
    formulas = [
        formula
        for node in _cvxpy.iterate_nodes(expression)
        if isinstance(node, cp.Expression) and not node.is_dcp()
        for formula in _match_formulas(node)
    ]
    return _format_forms(formulas)


@contextmanager
def explain_missing_atoms(loss_name: str) -> Iterator[None]:
    """Replace the error for `cp.cosh(z)`, or for a NumPy function of z, with the remedy."""
    try:
        yield
    except (AttributeError, RuntimeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, AttributeError) and error.obj is cp:
            name, cause = str(error.name), f"uses cp.{error.name}, which does not exist"
        elif isinstance(ufunc := frame.f_locals.get("ufunc"), np.ufunc):  # cvxpy refused it
            name, cause = ufunc.__name__, f"applies np.{ufunc.__name__} to z"
        else:
            raise
        remedy = _format_forms(_MISSING_ATOMS.get(name, [])) or " Use cvxpy's atoms."
        raise NotConvexError(f"The loss {loss_name} {cause}.{remedy}") from error


def _format_forms(formulas: list[str]) -> str:
    return "".join(f" Write {name} as {DCP_FORMS[name]}." for name in dict.fromkeys(formulas))


def _get_exponent(node: cp.Expression) -> float | None:
    if isinstance(node, ExactPower):
        return node.exponent
    return node.p.value if isinstance(node, _cvxpy.Power) else None


def _list_positive_addends(node: cp.Expression) -> list[cp.Expression]:
    """The addends that contain z, or none if any addend has a negative weight."""
    if any(parameter.value is None for parameter in node.parameters()):
        return []
    parts, constant = expand_addends(node)
    is_positive = all(np.all(weight >= 0) for weight in [constant, *(w for w, _ in parts)])
    return [part for _, part in parts] if is_positive else []


def _is_square(node: cp.Expression) -> bool:
    is_product = isinstance(node, cp.multiply) and are_structurally_equal(*node.args)
    return is_product or _get_exponent(node) == 2


def _match_formulas(node: cp.Expression) -> list[str]:
    if _get_exponent(node) == 0.5:
        addends = _list_positive_addends(node.args[0])
        return ["sqrt(r^2 + d^2)"] if addends and all(map(_is_square, addends)) else []
    if isinstance(node, cp.log):  # `log1p` too
        addends = _list_positive_addends(node.args[0])
        if len(addends) == 1 and isinstance(addends[0], cp.abs):
            return ["|r| - log(1 + |r|)"]
        if not addends or not all(isinstance(addend, cp.exp) for addend in addends):
            return []
        if len(addends) == 1:
            return ["log(1 + exp(r))"]
        return ["log(exp(r) + exp(s))", "log(cosh(r))"]
    if isinstance(node, _cvxpy.Divide):
        return ["1 / r"] if node.args[0].is_constant() and node.args[1].is_concave() else []
    if _is_square(node):
        return ["r r"] if isinstance(node, cp.multiply) else []
    for factor, other in (node.args, node.args[::-1]) if isinstance(node, cp.multiply) else []:
        if type(other) is cp.log and are_structurally_equal(factor, other.args[0]):
            return ["r log(r)"]
    return []
