"""The plot of a solution's multipliers on the graphs of its terms' subdifferentials."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import rel_entr

from cvxkernel._arrays import Array, RowData, compute_max_abs, flatten_column_major
from cvxkernel.errors import ModelError
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.functions.rowwise import RowwiseFunction
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.vector import AxisAtomFunction
from cvxkernel.plot.axes import escape_mathtext, resolve_axes
from cvxkernel.plot.fitted_model import describe_call
from cvxkernel.plot.losses import make_grid
from cvxkernel.solvers.solution import Solution

_MAX_GRAPH_COUNT = 20  # per term; more subdifferential graphs would hide the points
_MAX_LEGEND_LENGTH = 10  # entries; further terms are drawn without one
_MATCH_TOLERANCE = 1e-6  # relative difference between two computations of a loss's argument


class _Term(NamedTuple):
    """A term's function, with its arguments and multipliers at the solution."""

    name: str
    function: object
    z: Array
    p: Array


class _Coordinates(NamedTuple):
    """A row is drawn at (sign (z - origin), sign p)."""

    name: str
    labels: tuple[str, str]
    sign: RowData = 1.0
    origin: RowData = 0.0


class _Series(NamedTuple):
    name: str
    labels: tuple[str, str]
    points: tuple[Array, Array]


def optimality(solution: Solution, ax: Axes | None = None) -> Axes:
    """Each (z_i, P_i) on the graph of the subdifferential, where it lies if the fit is optimal.

    A margin loss is drawn at (y_i z_i, y_i P_i), and a regression loss at (z_i - y_i, P_i).
    A model whose terms all act on whole rows shows the Fenchel-Young equality of each row.
    """
    if not isinstance(solution, Solution) or not (solution.standard or solution.general):
        raise ModelError("This plot needs a Solution, straight from ck.solve, that has a point.")
    terms, ax = list(_iterate_terms(solution)), resolve_axes(ax)
    series = [
        _draw_graph(ax, term.function, term, _choose_coordinates(solution, term))
        for term in terms
        if isinstance(term.function, ScalarFunction) and term.function.is_separable
    ]
    title = r"$P_i \in \partial v_i(z_i)$"
    if not series:
        labels, title = (r"$P_i^\top z_i$", "$v_i(z_i) + v_i^*(P_i)$"), "Fenchel-Young equality"
        series = [_Series(t.name, labels, xy) for t in terms if (xy := _compute_row_sides(t))]
        if not series:
            raise ModelError("The model has no elementwise or row-wise term to draw.")
        ax.axline((series[0].points[0][0],) * 2, slope=1, color="0.6", linewidth=1, zorder=1)
    distinct_labels = dict.fromkeys(labels for _, labels, _ in series)
    for index, (name, labels, points) in enumerate(series):
        suffix = f": ({', '.join(labels)})" if len(distinct_labels) > 1 else ""
        label = escape_mathtext(name) + suffix if index < _MAX_LEGEND_LENGTH else None
        ax.scatter(*points, s=12, label=label)
    sides = zip(*distinct_labels, strict=True)
    x_label, y_label = (" or ".join(dict.fromkeys(side)) for side in sides)
    ax.set(xlabel=x_label, ylabel=y_label, title=title)
    ax.legend(fontsize="small")
    return ax


def _iterate_terms(solution: Solution) -> Iterator[_Term]:
    if solution.standard and solution.z is not None:
        form, point = solution.standard
        for block, rows in zip(form.blocks, form.rows, strict=True):
            name = _shorten_name(block.name, block.is_constraint)
            yield _Term(name, block.function, solution.z[rows], point.p[rows])
    elif solution.general:
        recovery, (x, p) = solution.general
        z = recovery.form.compute_rows(x)
        for term, (function, rows) in zip(recovery.terms, recovery.form.functions, strict=True):
            if term.on_kernel or not recovery.kernel_variables:  # leaves out the penalties
                name = _shorten_name(term.name, term.constraint is not None)
                yield _Term(name, function, z[rows], p[rows])


def _shorten_name(name: str, is_constraint: bool) -> str:
    """The outermost function of a term; its whole expression does not fit in a legend."""
    call = re.search(r"(\w+)\(", name)
    return "constraint" if is_constraint else call[1] if call else "loss"


def _choose_coordinates(solution: Solution, term: _Term) -> _Coordinates:
    """The margin or residual, if the term's rows are the arguments of a loss up to a constant."""
    evaluate = ExpressionEvaluator(solution.values)
    calls = [call for call in solution.loss_calls if call.y.size == call.z.size]
    groups = [[call] for call in sorted(calls, key=lambda call: call.name != term.name)]
    groups += [[call for call in calls if call.name == name] for name in {k.name for k in calls}]
    for group in groups if term.name != "constraint" else ():  # like terms may have been merged
        if sum(call.z.size for call in group) != term.z.size:
            continue
        z = np.concatenate([flatten_column_major(evaluate(call.z)) for call in group])
        y = np.concatenate([flatten_column_major(call.y) for call in group])
        if np.ptp(term.z - z) <= _MATCH_TOLERANCE * compute_max_abs(z):
            name = describe_call(group[0]) if len(group) == 1 else group[0].name
            offset = float(np.mean(term.z - z))
            if (np.abs(y) == 1).all():
                return _Coordinates(name, ("$y_i z_i$", "$y_i P_i$"), y, offset)
            return _Coordinates(name, ("$z_i - y_i$", "$P_i$"), 1.0, y + offset)
    return _Coordinates(term.name, ("$z_i$", "$P_i$"))


def _draw_graph(
    ax: Axes, function: ScalarFunction, term: _Term, coordinates: _Coordinates
) -> _Series:
    """Draw the subdifferentials of a sample of rows, and return the points that belong on them."""
    sign, origin, _ = np.broadcast_arrays(coordinates.sign, coordinates.origin, term.z)
    x, slopes = sign * (term.z - origin), sign * term.p
    grid = make_grid(np.array([x.min(), x.max()]), min_padding=0.0)
    # The prox maps the plot's diagonal onto the graph, including its vertical segments.
    diagonal_slope = (np.ptp(slopes) or 1.0) / (np.ptp(x) or 1.0)
    diagonal = (grid - grid.mean()) * diagonal_slope + (slopes.min() + slopes.max()) / 2
    for row in range(0, x.size, 1 + x.size // _MAX_GRAPH_COUNT):
        graph = function.select_rows(np.array([row])).compute_prox(
            sign[row] * grid + origin[row], sign[row] * diagonal, diagonal_slope
        )
        xy = sign[row] * (graph.x - origin[row]), sign[row] * graph.slope
        ax.plot(*xy, color="0.6", linewidth=1, zorder=1)
    return _Series(coordinates.name, coordinates.labels, (x, slopes))


def _compute_row_sides(term: _Term) -> tuple[Array, Array] | None:
    """p'z and v(z) + v*(p) for each row of a function that acts on whole rows."""
    function = term.function
    if isinstance(function, RowwiseFunction):
        sums = function.evaluate(term.z) + function.evaluate_conjugate_in_domain(term.p)
        return function.sum_by_group(term.p * term.z), function.sum_by_group(sums)
    if not isinstance(function, AxisAtomFunction):
        return None
    z, p = term.z[function.indices], term.p[function.indices]
    values = function.atom.numeric([term.z.reshape(function.atom.args[0].shape, order="F")])
    sums = function.weights * flatten_column_major(values)
    if not function.is_homogeneous:
        sums = sums + rel_entr(p, function.weights[:, None]).sum(axis=1)
    return (p * z).sum(axis=1), sums
