"""Changes of variables under which a conic solver sees a general form's numbers near 1."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, compute_max_abs
from cvxkernel._sparse import (
    compute_group_maxima,
    compute_row_maxima,
    round_to_power_of_two,
    scale_matrix,
)
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.vector import AxisAtomFunction
from cvxkernel.problems.general import GeneralForm, GeneralPoint
from cvxkernel.solvers.conic.scaling import estimate_usual_magnitude

_MODERATE = 1e2  # a solver's own equilibration handles magnitudes from the reciprocal up to this
_MAX_OFFSET = 1e3  # a constraint with a larger offset is scaled down, or it would swamp the rest
_MAX_CONDITION = 1e3  # columns that are more collinear than this are orthogonalised
_MAX_SVD_COST = 2e8  # rows times columns squared: about 0.1 s
_NULL_SINGULAR_VALUE = 1e-14  # relative to the largest


@dataclass(frozen=True, eq=False)
class Frame:
    """x = center + basis @ d, with the rows and the objective in the given units."""

    center: Array
    basis: Matrix
    row_units: Array
    objective_unit: float

    def transform(self, problem: GeneralForm) -> GeneralForm:
        """The problem in d."""
        moved, terms = problem.substitute(self.center, self.basis), []
        for term, (f, rows) in zip(problem.terms, problem.functions, strict=True):
            units, reference = self.row_units[rows], problem.reference[rows]
            if not isinstance(f, ScalarFunction):
                f = f.scale(units.max(initial=0.0) / self.objective_unit)
            elif not term.is_constraint:
                f = compose_affine(f, 1 / self.objective_unit, units, reference)
            elif np.any(
                np.isfinite(f.domain[0]) & (f.domain[0] != 0)
                | np.isfinite(f.domain[1]) & (f.domain[1] != 0)
            ):
                f = compose_affine(f, 1.0, units, reference)
            terms.append(replace(term, function=f))
        return GeneralForm(
            scale_matrix(moved.matrix, 1 / self.row_units, np.ones(moved.cost.size)),
            (moved.offset - problem.reference) / self.row_units,
            moved.cost / self.objective_unit,
            terms,
        )

    def recover(self, point: GeneralPoint) -> GeneralPoint:
        """The original problem's point."""
        return GeneralPoint(
            self.center + self.basis @ point.x, self.objective_unit / self.row_units * point.p
        )


@np.errstate(all="ignore")
def make_frame(problem: GeneralForm, center: Array) -> Frame:
    """Each variable in units of its length near `center`, and collinear columns orthogonalised."""
    # Loose bounds make the lengths large, and then the center's own magnitude is the better unit.
    magnitudes = np.maximum(np.abs(center), problem.base_lengths)
    lengths = round_to_power_of_two(np.minimum(problem.estimate_lengths(center), magnitudes))
    basis = sp.diags_array(lengths, format="csr")
    row_units = _compute_row_units(problem, center, compute_row_maxima(problem.matrix @ basis))
    whitening = _compute_whitening(scale_matrix(problem.matrix, 1 / row_units, lengths))
    basis = basis if whitening is None else sp.csr_array(basis @ whitening)
    return Frame(
        center, basis, row_units, _estimate_objective_unit(problem, center, basis, row_units)
    )


@np.errstate(all="ignore")
def _make_uniform_frame(problem: GeneralForm) -> Frame:
    """One unit for all variables and rows, which keeps the proportions that the user chose."""
    origin, unit = np.zeros(problem.cost.size), _round_unless_moderate(problem.usual_magnitude)
    if not all(getattr(f, "is_homogeneous", True) for f, _ in problem.functions):
        unit = 1.0
    basis = unit * sp.eye_array(origin.size, format="csr")
    row_units = _compute_row_units(problem, origin, np.full(problem.offset.size, unit))
    slope = _estimate_objective_unit(problem, origin, basis, row_units) / unit
    return Frame(origin, basis, row_units, unit * _round_unless_moderate(slope))


def _round_unless_moderate(magnitude: float) -> float:
    return (
        1.0 if 1 / _MODERATE < magnitude < _MODERATE else estimate_usual_magnitude([magnitude], 1.0)
    )


def list_frames(problem: GeneralForm) -> Iterator[Frame]:
    """The frames for a first solve, the most promising first."""
    maxima = np.concatenate([compute_row_maxima(m) for m in (problem.matrix, problem.matrix.T)])
    quartiles = np.quantile(maxima[maxima > 0], [0.25, 0.75]) if maxima.any() else np.ones(2)
    is_balanced = quartiles[0] > 1 / _MODERATE and compute_max_abs(maxima) < _MODERATE**2
    is_balanced &= quartiles[1] < _MODERATE and problem.usual_magnitude < _MODERATE**2
    if is_balanced:
        yield _make_uniform_frame(problem)
    yield make_frame(problem, problem.center)
    yield make_frame(problem, 0 * problem.center)
    if not is_balanced:
        yield _make_uniform_frame(problem)


def _compute_row_units(problem: GeneralForm, center: Array, changes: Array) -> Array:
    """Units for rows that change by `changes` over one unit of the variables."""
    distances = np.abs(problem.compute_rows(center) - problem.reference)
    units = np.maximum(changes, problem.is_constraint_row * distances / _MAX_OFFSET)
    units = round_to_power_of_two(compute_group_maxima(units, problem.groups))
    for f, rows in problem.functions:
        if not getattr(f, "is_homogeneous", True):
            units[rows] = 1.0
    return units


def _compute_whitening(matrix: Matrix) -> Array | None:
    """T such that matrix @ T has orthogonal columns, where that is both needed and affordable."""
    row_count, column_count = matrix.shape
    if not (
        matrix.nnz and column_count <= row_count and row_count * column_count**2 <= _MAX_SVD_COST
    ):
        return None
    _, values, vectors = np.linalg.svd(matrix.toarray(), full_matrices=False)
    values = np.where(values > _NULL_SINGULAR_VALUE * values[0], values / values[0], 1.0)
    return vectors.T / values if values.min() < 1 / _MAX_CONDITION else None


def _estimate_objective_unit(
    problem: GeneralForm, center: Array, basis: Matrix, row_units: Array
) -> float:
    """The usual change of a term's row, or of the linear cost, over one unit."""
    z, changes = problem.compute_rows(center), [compute_max_abs(problem.cost @ basis)]
    for term, (f, rows) in zip(problem.terms, problem.functions, strict=True):
        if isinstance(f, AxisAtomFunction):
            changes.append(compute_max_abs(f.weight) * compute_max_abs(row_units[rows]))
        elif isinstance(f, ScalarFunction) and not term.is_constraint:
            steps = (side * row_units[rows] for side in (-0.4, 0.4))
            slopes = [
                f.compute_subdifferential(f.project_onto_domain(z[rows] + step)).right
                for step in steps
            ]
            slope = np.abs(np.nan_to_num(slopes, posinf=0.0, neginf=0.0)).max(axis=0)
            changes += (
                [float(np.median((slope * row_units[rows])[slope > 0]))] if slope.any() else []
            )
    return estimate_usual_magnitude(changes, 1.0)
