"""Notes that name, in the user's terms, the conditions that a failed certificate finds broken."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, compute_max_abs
from cvxkernel.duality.certificate import Assessment, Certificate, Condition, Note, NoteKind
from cvxkernel.formatting.problem import try_derive_system
from cvxkernel.formatting.sources import SourceNames
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.parsing.parser import Model
from cvxkernel.solvers.formulation import Candidate, Values
from cvxkernel.solvers.solution import PointReader
from cvxkernel.solvers.status import Outcome

if TYPE_CHECKING:
    from cvxkernel.formatting.structured.system import System

_MAX_NOTE_COUNT = 3  # for each kind of condition
_FEASIBILITY = Condition.PRIMAL_FEASIBILITY, Condition.DUAL_FEASIBILITY


@dataclass(eq=False)
class FailureExplainer:
    """Derives the problem's printed conditions once, when the first certificate needs them."""

    problem: cp.Problem
    model: Model

    @cached_property
    def _system(self) -> System | None:
        return try_derive_system(self.problem, self.model)

    def explain_certificate(
        self, reader: PointReader, assessment: Assessment[Any], given: Candidate | None = None
    ) -> Certificate:
        """The certificate, with a note for each broken condition that the point's values decide.

        The values in `given` take precedence over the assessment's, which are repaired.
        """
        certificate = assessment.certificate
        if certificate.ok or all(condition.ok for condition in certificate.conditions):
            return certificate
        values = reader.recover_variables(assessment) | (given.values if given else {})
        P = given.P if given and given.P is not None else reader.describe_point(assessment).get("P")
        P = None if P is None or isinstance(P, dict) else np.asarray(P, dtype=float)
        notes = (Note(x, NoteKind.VIOLATION) for x in self._list_notes(certificate, values, P))
        return replace(certificate, notes=(*notes, *certificate.notes))

    def explain_outcome(self, reader: PointReader, outcome: Outcome) -> Outcome:
        """An inaccurate outcome with the notes in its certificate and its reason."""
        attempt = outcome.attempt
        if outcome.status != cp.OPTIMAL_INACCURATE or attempt is None or attempt.assessment is None:
            return outcome
        certificate = self.explain_certificate(reader, attempt.assessment)
        notes = [x for x in certificate.notes if x not in attempt.assessment.certificate.notes]
        assessment = replace(attempt.assessment, certificate=certificate)
        return outcome._replace(
            attempt=attempt._replace(assessment=assessment),
            reason=" ".join([*notes, outcome.reason]).strip(),
        )

    def _list_notes(
        self, certificate: Certificate, values: Values, P: Array | None
    ) -> Iterator[str]:
        from cvxkernel.formatting.structured.violations import list_violations  # imports SymPy

        if self._system is None:
            if not certificate.feasible:
                yield from self._name_violated_constraints(values, certificate.tol)
            return
        tol, violations = certificate.tol, list(list_violations(self._system, values, P))
        violations.sort(key=lambda violation: -violation.amount)
        failed = {condition.name for condition in certificate.conditions if not condition.ok}
        is_feasible = True
        for condition in (*_FEASIBILITY, Condition.FENCHEL_YOUNG, Condition.STATIONARITY):
            own = [x for x in violations if x.condition is condition]
            if not own or not (is_feasible or condition in _FEASIBILITY):
                continue  # a violated constraint breaks the equalities too
            if condition is Condition.DUAL_FEASIBILITY:
                threshold = np.inf if P is None else tol * compute_max_abs(P)
            elif condition is Condition.PRIMAL_FEASIBILITY:
                threshold = tol * own[0].amount if condition in failed else np.inf
            elif condition in failed:  # the tolerance bounds a sum, so name the largest addend
                threshold = max(min(tol * certificate.scale, own[0].amount), tol * own[0].amount)
            else:
                is_listed = any(x.name == condition for x in certificate.conditions)
                is_undecided = condition is Condition.FENCHEL_YOUNG and not is_listed
                threshold = tol * certificate.scale if is_undecided else np.inf
            broken = [x for x in own if x.amount >= threshold]
            is_feasible = is_feasible and not (broken and condition in _FEASIBILITY)
            for _, text, amount, index in broken[:_MAX_NOTE_COUNT]:
                location = f" at index {', '.join(map(str, index))}" if index else ""
                yield f"{text} is violated by {amount:.2g}{location}."

    def _name_violated_constraints(self, values: Values, tol: float) -> list[str]:
        notes, names = [], SourceNames(self.model.statement)
        for constraint in self.model.statement.normalized_constraints:
            evaluate = ExpressionEvaluator(values, {x: np.ones(x.shape) for x in values})
            evaluate.require(constraint.constraint)
            if evaluate.violation > tol:
                notes.append(f"{names.rename_leaves(constraint.name)} is violated.")
        return notes[:_MAX_NOTE_COUNT]
