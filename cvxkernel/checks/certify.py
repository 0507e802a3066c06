"""`ck.certify`: find what a point lacks, and certify it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import (
    Array,
    convert_to_floats,
    convert_to_shape,
    flatten_column_major,
    require_type,
)
from cvxkernel.duality.certificate import Assessment, Certificate
from cvxkernel.errors import InputError, ModelError
from cvxkernel.parsing.parser import Model, parse_problem
from cvxkernel.solvers.explanation import FailureExplainer
from cvxkernel.solvers.formulation import Candidate, Formulation, Values
from cvxkernel.solvers.general import GeneralFormulation
from cvxkernel.solvers.solve import make_formulation, require_tolerance


def certify(
    problem: cp.Problem,
    c: ArrayLike | None = None,
    b: ArrayLike | None = None,
    P: ArrayLike | None = None,
    values: Mapping[Any, ArrayLike] | None = None,
    tol: float = 1e-6,
) -> Certificate:
    """Certify anybody's answer to a problem, whole or in part.

    What is missing is derived: c from P, the best b, and the P that gives the tightest bound.
    With no point given, it takes the variables' present values; it never mixes them into one.

    Args:
        problem: cp.Problem DCP problem.
        c: The kernel's coefficients.
        b: The free bias.
        P: The multipliers, in the paper's sign.
        values: Values by variable or its name, and multipliers by constraint.
        tol: The relative gap that counts as optimal.

    Examples:
        >>> import cvxkernel as ck
        >>> K, c, b = ck.Gram([1.0, 3.0], ck.Linear()), cp.Variable(2), cp.Variable()
        >>> fit = cp.sum(ck.hinge(K @ c + b, [-1, 1])) + 0.1 / 2 * ck.kernel_quad(c, K)
        >>> problem = cp.Problem(cp.Minimize(fit))
        >>> ck.certify(problem, P=[0.05, -0.05]).ok, ck.certify(problem, P=[0.04, -0.04]).ok
        (True, False)
    """
    explainer = FailureExplainer(problem, parse_problem(problem))
    return certify_candidate(explainer, tol, c, b, P, values)[1].certificate


def certify_candidate(
    explainer: FailureExplainer,
    tol: float,
    c: ArrayLike | None = None,
    b: ArrayLike | None = None,
    P: ArrayLike | None = None,
    values: Mapping[Any, ArrayLike] | None = None,
) -> tuple[Formulation[Any], Assessment[Any]]:
    """The completed point with its certificate, and the formulation to which it belongs."""
    candidate = _read_candidate(explainer.model, tol, c, b, P, values)
    formulation, assessment = _assess_candidate(explainer.model, candidate, tol)
    certificate = explainer.explain_certificate(formulation, assessment, candidate)
    return formulation, replace(assessment, certificate=certificate)


def _read_candidate(
    model: Model,
    tol: float,
    c: ArrayLike | None,
    b: ArrayLike | None,
    P: ArrayLike | None,
    values: Mapping[Any, ArrayLike] | None,
) -> Candidate:
    require_tolerance(tol)
    require_type("values", values, Mapping | None, "a dict by variable")
    if c is None and b is None and P is None and values is None:
        values = _get_present_values(model)
    return Candidate(*_resolve_keys(model, values or {}), c, b, P)


def _assess_candidate(
    model: Model, candidate: Candidate, tol: float
) -> tuple[Formulation[Any], Assessment[Any]]:
    # Only the general form has a multiplier for each of the user's constraints as written.
    formulation = GeneralFormulation(model.general) if candidate.duals else make_formulation(model)
    return formulation, formulation.certify_candidate(candidate, tol)


def _get_present_values(model: Model) -> Values:
    values = {variable: variable.value for variable in model.statement.variables}
    if values and all(value is None for value in values.values()):
        raise ModelError(
            "The variables have no values. Solve the problem, or pass c=, P= or values=."
        )
    return {variable: value for variable, value in values.items() if value is not None}


def _resolve_keys(
    model: Model, values: Mapping[Any, ArrayLike]
) -> tuple[Values, dict[cp.Constraint, Array]]:
    """The values by variable, and the multipliers by constraint."""
    variables = {key: x for x in model.statement.variables for key in (x.name(), x.id)}
    constraints = {source for k in model.statement.normalized_constraints for source in k.sources}
    known, duals = {}, {}
    for key, value in values.items():
        if isinstance(key, cp.Constraint) and key in constraints:
            parts: Any = value if len(key.dual_variables) > 1 else [value]
            duals[key] = np.concatenate(
                [flatten_column_major(convert_to_floats(part, "A multiplier")) for part in parts]
            )
        elif (
            x := variables.get(key if isinstance(key, str) else getattr(key, "id", None))
        ) is not None:
            known[x] = convert_to_shape(value, x.name(), x.shape)
        else:
            raise InputError(
                f"values holds {key}, which is no variable or constraint of the problem."
            )
    return known, duals
