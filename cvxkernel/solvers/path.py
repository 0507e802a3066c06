"""`ck.path`: solutions along a Parameter, each started from the one before."""

from collections.abc import Iterable
from dataclasses import replace
from operator import length_hint
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import require_flag, require_type
from cvxkernel._progress import show_progress
from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.solvers.solution import Solution
from cvxkernel.solvers.solve import solve


def path(problem: Any, parameter: Any, values: Iterable[Any], **options: Any) -> list[Solution]:
    """One `Solution` for each value of the parameter, in the order given.

    Neighbouring values make the best warm starts, and strong regularisation is the cheapest
    beginning. The options go to `solve`, and `verbose=True` shows a progress bar over the values.
    The parameter and the problem are left at the last value.

    Examples:
        >>> import cvxkernel as ck
        >>> K, c, lam = ck.Gram.from_matrix([[1.0]]), cp.Variable(1), cp.Parameter(pos=True)
        >>> fit = cp.sum(ck.squared(K @ c, [2.0])) + lam / 2 * ck.kernel_quad(c, K)
        >>> [round(s.value, 6) for s in ck.path(cp.Problem(cp.Minimize(fit)), lam, [3.0, 1.0])]
        [1.5, 1.0]
    """
    require_type("problem", problem, cp.Problem, "a cp.Problem")
    if not np.iterable(values):
        raise InputTypeError(f"values must be iterable, not {type(values).__name__}.")
    if not isinstance(parameter, cp.Parameter):
        raise InputTypeError(f"parameter must be a cp.Parameter, not {type(parameter).__name__}.")
    sources = [getattr(known, "source", known) for known in problem.parameters()]
    if not any(parameter is leaf for source in sources for leaf in source.parameters()):
        raise InputError(f"{parameter.name()} is not a Parameter of the problem.")
    require_flag("verbose", verbose := options.get("verbose", False))
    solutions: list[Solution] = []
    with show_progress(verbose, "Path", length_hint(values) or None, "solve") as advance:
        for value in values:
            try:
                parameter.value = value
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{parameter.name()} cannot take the value {value}: {error}"
                ) from error
            start: dict[str, Any] = {"warm_start": solutions[-1] if solutions else None}
            solution = solve(problem, **start | options)
            solutions.append(replace(solution, path_parameter=(parameter.name(), parameter.value)))
            advance(1, solutions[-1].status)
    return solutions
