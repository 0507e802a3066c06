"""The certificate: a gap, split into optimality conditions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, Self

import numpy as np

from cvxkernel._arrays import Array, compute_max_abs, flatten_column_major
from cvxkernel._reports import format_html_report, format_text_report

SUMMED_FIELDS = "primal", "dual", "gap", "scale", "rounding"  # over independent problems
_WORST_ROW_COUNT = 3
_DECISIVE_ROUNDING = 0.2  # rounding above this share of tol is named as the cause of a failure


class Condition(StrEnum):
    """The optimality conditions, by the names under which a certificate lists them."""

    FENCHEL_YOUNG = "Fenchel-Young"
    DUAL_FEASIBILITY = "dual feasibility"
    STATIONARITY = "stationarity"
    PRIMAL_FEASIBILITY = "primal feasibility"
    LAGRANGIAN_OPTIMALITY = "Lagrangian optimality"
    COMPLEMENTARY_SLACKNESS = "complementary slackness"
    GIVEN_P = "given P"
    UPPER_BOUND = "upper bound"
    VALID_BOUND = "valid bound"


class NoteKind(Enum):
    CONVENTION = auto()  # the multipliers would pass in another sign or scaling
    ROUNDING = auto()  # float64 cannot decide
    VIOLATION = auto()  # a broken condition, in the user's terms


class Note(str):
    """A note that code selects by its `kind`."""

    kind: NoteKind | None

    def __new__(cls, text: str, kind: NoteKind | None = None) -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        return note


@dataclass(frozen=True)
class Residual:
    """One optimality condition.

    Attributes:
        name: The condition in words.
        formula: The condition in symbols.
        residual: By how much it is missed, relative to the scale on which `tol` applies.
        ok: Whether that is within `tol`.
        worst: The rows that contribute most, worst first.
        samples: Each row's share of the residual, where the condition is one per row.
    """

    name: str
    formula: str
    residual: float
    ok: bool
    worst: tuple[int, ...] = ()
    samples: Array | None = field(default=None, repr=False, compare=False)

    @staticmethod
    def measure(
        condition: Condition,
        formula: str,
        residual: float,
        tol: float,
        samples: Array | None = None,
    ) -> Residual:
        residual = float(np.inf if np.isnan(residual) else residual)
        worst: list[int] = []
        if samples is not None and (top := (samples > 0).nonzero()[0]).size:
            top = top[np.argpartition(-samples[top], min(_WORST_ROW_COUNT, top.size - 1))]
            top = top[:_WORST_ROW_COUNT]
            worst = top[np.argsort(-samples[top])].tolist()
        return Residual(
            condition.value, formula, residual, bool(residual <= tol), tuple(worst), samples
        )


class Conditions(tuple[Residual, ...]):
    """The conditions in order, which can also be looked up by name."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return {condition.name: condition for condition in self}[key]
        return super().__getitem__(key)


@dataclass(frozen=True, repr=False)
class Certificate:
    """What can be proved about a point, from the problem and the point alone.

    Attributes:
        ok: Whether the point is optimal to `tol`, with rounding allowed for.
        primal: The objective at the point.
        dual: The dual's objective, a bound on the optimum from the other side.
        gap: The distance between the two.
        relative_gap: gap / scale.
        scale: primal - L, where L is the sum of the terms' infima.
        rounding: An estimate of float64's error in the gap.
        conditions: The optimality conditions, each a `Residual`.
        notes: What is assumed, what cannot be decided, and hints.
    """

    ok: bool
    primal: float
    dual: float
    gap: float
    relative_gap: float
    scale: float
    rounding: float
    tol: float
    conditions: Conditions
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    @property
    def feasible(self) -> bool:
        """Whether the point meets the hard constraints, so that `primal` is a bound."""
        return self.get_residual(Condition.PRIMAL_FEASIBILITY) <= self.tol

    def get_residual(self, *conditions: Condition) -> float:
        """The largest residual among those of the conditions that apply; 0 if none does."""
        return max((c.residual for c in self.conditions if c.name in conditions), default=0.0)

    def describe_worst_condition(self) -> str:
        """A sentence on the condition with the largest residual."""
        worst = max(self.conditions, key=lambda condition: condition.residual)
        condition = f"{worst.name} ({worst.formula})"
        return f"It misses the tolerance: {condition} is off by {worst.residual:.0e}."

    def add_condition(self, residual: Residual) -> Certificate:
        """A copy that also requires this condition."""
        conditions = Conditions([*self.conditions, residual])
        return replace(self, ok=self.ok and residual.ok, conditions=conditions)

    @property
    def rank(self) -> tuple[bool, float, bool]:
        """Orders certificates, the best first."""
        return not self.ok, self.max_relative_residual, not self.feasible

    @property
    def max_relative_residual(self) -> float:
        """The largest relative error that the certificate leaves open."""
        parts = [abs(self.gap) + self.rounding, *(c.residual * self.scale for c in self.conditions)]
        worst = float(np.max(parts)) / self.scale if self.scale > 0 else np.inf
        worst = np.inf if np.isnan(worst) else worst
        return min(worst, self.tol) if self.ok else max(worst, self.tol)

    def _build_report(self) -> tuple[list[str], list[list[str]], Sequence[str]]:
        verdict = "Certified optimal" if self.ok else "Not certified"
        headline = [
            f"{verdict}: relative gap {self.relative_gap:.1e}, tolerance {self.tol:g}",
            f"primal {self.primal:.10g}, dual {self.dual:.10g}",
        ]
        rows = [
            [
                c.name,
                c.formula,
                f"{c.residual:.1e}",
                "yes" if c.ok else "NO",
                ", ".join(map(str, c.worst)),
            ]
            for c in self.conditions
        ]
        return headline, [["condition", "", "residual", "holds", "worst rows"], *rows], self.notes

    def __repr__(self) -> str:
        return format_text_report(*self._build_report())

    def _repr_html_(self) -> str:
        return format_html_report(*self._build_report())


@dataclass(frozen=True, eq=False)
class Assessment[PointType]:
    """A certificate, with the point that it is for and the arguments z of that point's terms.

    The point's multipliers are the repaired ones. With `is_zero_optimum`, the gap is judged on the
    scale of the data because the objective has none, and the multipliers may be only noise.
    """

    point: PointType
    z: Array
    certificate: Certificate
    is_zero_optimum: bool = False


class Gap(NamedTuple):
    """The numbers behind a verdict, for a minimum. `error` bounds the gap without cancellation."""

    primal: float
    dual: float
    gap: float
    error: float
    rounding: float
    scale: float


def build_certificate(
    sense: float,
    numbers: Gap,
    tol: float,
    residuals: list[Residual],
    notes: list[str],
    rounding_remedy: str,
) -> Certificate:
    """The verdict: the gap with its rounding, and every condition, must be within `tol`."""
    primal, dual, gap, error, rounding, scale = map(float, numbers)
    failures = [
        f"{c.name} (residual {c.residual:.1e} in {c.formula})" for c in residuals if not c.ok
    ]
    ok, unit = (
        error + rounding <= tol * scale < np.inf and not failures,
        scale or float(np.finfo(float).tiny),
    )
    if failures:
        notes = [*notes, f"These conditions exceed tol: {', '.join(failures)}."]
    if not ok and rounding > _DECISIVE_ROUNDING * tol * scale:
        text = f"float64 cannot decide: rounding alone may be {rounding / unit:.0e} of the scale."
        notes = [*notes, Note(f"{text} {rounding_remedy}", NoteKind.ROUNDING)]
    is_finite = np.isfinite(gap + primal)
    return Certificate(
        bool(ok),
        sense * primal,
        sense * (dual if np.isfinite(dual) else -np.inf),
        gap if is_finite else np.inf,
        gap / unit if is_finite else np.inf,
        scale,
        rounding,
        tol,
        Conditions(residuals),
        tuple(notes),
    )


def measure_slackness(products: Array, tol: float) -> Residual:
    """Complementary slackness, from each constraint's relative multiplier * g(x)."""
    condition, formula = Condition.COMPLEMENTARY_SLACKNESS, "multiplier g(x) = 0"
    return Residual.measure(condition, formula, products.sum(), tol, products)


def measure_given_multipliers(derived: Array, given: Array, tol: float) -> Residual:
    """The condition that the multipliers of the terms add up to the P that was given."""
    errors = np.abs(flatten_column_major(derived) - flatten_column_major(given))
    errors /= compute_max_abs(given) or compute_max_abs(derived) or 1.0
    return Residual.measure(
        Condition.GIVEN_P, "the terms' multipliers add up to P", errors.max(), tol, errors
    )


def combine_certificates(parts: Sequence[Certificate]) -> Certificate:
    """The certificate of independent problems together: it holds if each of theirs does."""
    sums = {name: sum(getattr(part, name) for part in parts) for name in SUMMED_FIELDS}
    return summarize_certificates(dict(enumerate(parts)), len(parts), sums)


def summarize_certificates(
    candidates: dict[int, Certificate], count: int, sums: dict[str, Any]
) -> Certificate:
    """The same for `count` problems, from their `sums` and `candidates` for the worst."""
    if count == 1:
        return candidates[0]
    index, worst = max(candidates.items(), key=lambda pair: pair[1].rank)
    note = f"It covers {count} problems, and shows the conditions of the worst, number {index}."
    return replace(worst, **sums, notes=(note, *worst.notes))
