"""The result of a cross-check, and how it prints."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cvxkernel._arrays import Array, compute_max_abs, convert_to_array
from cvxkernel._reports import format_html_report, format_text_report
from cvxkernel.duality.certificate import Certificate
from cvxkernel.errors import InputError, ModelError
from cvxkernel.problems.standard import StandardForm
from cvxkernel.solvers.support import project_onto_subdifferential

# d is in the null space of K if d'Kd is below this fraction of its diagonal part.
_NULL_SPACE_TOLERANCE = 1e-6
# A relative step to either side of a kink, large enough to exceed the rounding of its position.
_KINK_STEP = 1e-9


@dataclass(frozen=True, eq=False)
class Row:
    """The result of one solver on one form, or of one candidate.

    Attributes:
        solver: The solver's name, or the candidate's.
        form: "primal", "dual", or "given" for a candidate.
        status: "certified", "inaccurate", "failed" or "refuted".
        reported: The status that the solver itself gave.
        reason: Why the row is not certified.
        value: The objective of the form that was solved.
        P: The multiplier of K c; for a problem without a kernel, those of all its terms.
        p: The multipliers of the terms' rows, one term after the other.
        z: The arguments of those rows, in the standard form.
    """

    solver: str
    form: str
    status: str = "failed"
    reported: str = ""
    reason: str = ""
    value: float | None = None
    certificate: Certificate | None = field(default=None, repr=False)
    P: Any = field(default=None, repr=False)
    p: Any = field(default=None, repr=False)
    z: Any = field(default=None, repr=False)
    claims_primal: bool = field(default=False, repr=False)
    claims_dual: bool = field(default=False, repr=False)

    @property
    def label(self) -> str:
        return self.solver + {"primal": " (P)", "dual": " (D)"}.get(self.form, "")


@dataclass(frozen=True, repr=False)
class Table:
    """Rows of text that print in a terminal and in a notebook. The first row is the header."""

    rows: list[list[str]]

    def __repr__(self) -> str:
        return format_text_report([], self.rows, [])

    def _repr_html_(self) -> str:
        return format_html_report([], self.rows, [])


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck:
    """`ok` says that at least two rows are certified and none is refuted."""

    rows: tuple[Row, ...]
    tol: float
    finding: str = ""
    standard: StandardForm | None = None

    @property
    def ok(self) -> bool:
        return len(self._filter_rows("certified")) >= 2 and not self._filter_rows("refuted")

    def __bool__(self) -> bool:
        return self.ok

    def _filter_rows(self, status: str) -> list[Row]:
        return [row for row in self.rows if row.status == status]

    def find_reference_row(self, form: str) -> Row | None:
        """The most accurate row with multipliers, of the given form if one is certified."""
        rows = [row for row in self.rows if row.p is not None and row.certificate is not None]
        return min(
            rows,
            key=lambda row: (not row.certificate, row.form != form, abs(row.certificate.gap)),  # type: ignore[union-attr]
            default=None,
        )

    def _compute_distances_to_dual(self, row: Row) -> Array | None:
        """The relative distance of each multiplier from the solution of (D)."""
        reference = self.find_reference_row("dual")
        if reference is None or row.P is None:
            return None
        return np.abs(row.P - reference.P) / (compute_max_abs(reference.P) or 1.0)

    def _compute_distances_to_subdifferential(self, row: Row) -> Array | None:
        """The same from the subdifferential at the z of (P)'s solution."""
        reference = self.find_reference_row("primal")
        if reference is None or row.p is None or self.standard is None:
            return None
        return np.abs(
            project_onto_subdifferential(self.standard, reference.z, row.p).slope - row.p
        ) / (compute_max_abs(reference.p) or 1.0)

    @property
    def verdict(self) -> str:
        """The outcome in words."""
        certified = self._filter_rows("certified")
        if self.ok:
            counts = "All" if len(certified) == len(self.rows) else f"{len(certified)} of"
            lines = [f"OK. {counts} {len(self.rows)} answers are certified to {self.tol:g}."]
        elif refuted := [row.label for row in self._filter_rows("refuted")]:
            lines = [
                f"NOT OK. {' and '.join(refuted)} {'is' if len(refuted) == 1 else 'are'} wrong."
            ]
        else:
            count = "is one" if certified else "are none"
            lines = [f"NOT OK. It takes two certified answers, and there {count}."]
        lines += [
            self.finding,
            self._describe_agreement([row for row in certified if row.P is not None]),
        ]
        lines += [f"{row.label}: {row.reason}" for row in self.rows if row.status != "certified"]
        notes = (note for row in certified if row.certificate for note in row.certificate.notes)
        return "\n".join(filter(None, [*lines, *dict.fromkeys(notes)]))

    def _describe_agreement(self, rows: list[Row]) -> str:
        if len(rows) < 2:
            return ""
        multiplier_scale = max(compute_max_abs(row.P) for row in rows) or 1.0
        difference = max(
            (a.P - b.P for a, b in itertools.combinations(rows, 2)), key=compute_max_abs
        )
        distance = compute_max_abs(difference) / multiplier_scale
        if distance <= 10 * self.tol**0.5:  # a gap bounds the error in P by its square root
            return f"Their multipliers agree to {distance:.0e}."
        if self.standard is None:
            return f"Their multipliers differ by {distance:.0e}: they are optimal, but not unique."
        gram = self.standard.gram
        product_difference = compute_max_abs(gram.multiply(difference)) / (
            compute_max_abs(gram.multiply(rows[0].P)) or gram.diagonal.max() * multiplier_scale
        )
        if gram.operator.compute_quadratic_form(difference)[0] > _NULL_SPACE_TOLERANCE * (
            gram.diagonal @ difference**2
        ):
            return f"Their multipliers differ by {distance:.0e}, which the tolerance leaves open."
        return (
            f"Their multipliers differ by {distance:.0e} only because they are not unique: K is "
            f"singular in that direction, and KP agrees to {product_difference:.0e}."
        )

    def samples(self, rows: int | Sequence[int] | Array = 10) -> Table:
        """The comparison sample by sample: for the given rows, or the number that differ most."""
        reference = self.find_reference_row("primal")
        compared = [row for row in self.rows if row.p is not None]
        if reference is None:
            raise ModelError("No row has multipliers to compare.")
        indices, row_count = convert_to_array(rows, "rows"), np.size(reference.p)
        is_valid = indices.dtype.kind in "iu" and indices.ndim <= 1
        if not is_valid or (
            indices.ndim and ((indices < -row_count) | (indices >= row_count)).any()
        ):
            raise InputError(f"rows must be a count or indices below {row_count}, not {rows!r}.")
        if indices.ndim == 0:
            spread = np.ptp([row.p for row in compared], axis=0)
            indices = np.argsort(-spread, kind="stable")[:indices]
        columns = {"row": [str(row) for row in indices]}
        if self.standard is not None and self.standard.function.is_separable:
            function, z = self.standard.function, reference.z
            x, _, curvature = project_onto_subdifferential(self.standard, z, reference.p)
            step = np.where(
                np.isinf(curvature), _KINK_STEP * function.estimate_argument_scale(z), 0
            )
            left = function.compute_subdifferential(function.project_onto_domain(x - step)).left
            right = function.compute_subdifferential(function.project_onto_domain(x + step)).right
            columns["z"] = [f"{value:.6g}" for value in z[indices]]
            bounds = zip(left[indices] + 0.0, right[indices] + 0.0, strict=True)  # no "-0"
            columns["subdifferential"] = [f"[{low:.6g}, {high:.6g}]" for low, high in bounds]
        table = [[name, *cells] for name, cells in columns.items()]
        table += [[row.label, *(f"{value:.6g}" for value in row.p[indices])] for row in compared]
        return Table([list(line) for line in zip(*table, strict=True)])

    def _build_table(self) -> list[list[str]]:
        def format_maximum(distances: Array | None) -> str:
            return "" if distances is None else f"{compute_max_abs(distances):.0e}"

        table = [["solver", "form", "status", "value", "gap", "P vs (D)", "P vs dv(z)"]] + [
            [
                row.solver,
                row.form,
                row.status,
                row.reported if row.value is None else f"{row.value:.9g}",
                "" if row.certificate is None else f"{row.certificate.relative_gap:.0e}",
                format_maximum(self._compute_distances_to_dual(row)),
                format_maximum(self._compute_distances_to_subdifferential(row)),
            ]
            for row in self.rows
        ]
        return table if self.standard is not None else [line[:-1] for line in table]

    def __repr__(self) -> str:
        return format_text_report([], self._build_table(), [self.verdict])

    def _repr_html_(self) -> str:
        return format_html_report([], self._build_table(), self.verdict.splitlines())
