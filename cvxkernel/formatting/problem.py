"""The choice between the structured and the numerical way to print a problem's dual."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel.duality.programs import DualProgram
from cvxkernel.formatting.dual import DualFormatter
from cvxkernel.formatting.notation import Notation
from cvxkernel.kernels.atoms import KernelQuad
from cvxkernel.parsing.parser import Model

if TYPE_CHECKING:
    from cvxkernel.formatting.structured.sheet import Sheet
    from cvxkernel.formatting.structured.system import System


@dataclass(frozen=True, repr=False)
class OptimalityConditions:
    """A problem's optimality conditions, which print as text, and in a notebook as formulas."""

    _text: str
    _latex: str

    def __repr__(self) -> str:
        return self._text

    def latex(self) -> str:
        """The conditions as LaTeX, without delimiters."""
        return self._latex

    def _repr_latex_(self) -> str:
        return f"$${self._latex}$$"


def try_derive_system(
    problem: cp.Problem, model: Model, uses_closed_forms: bool = False
) -> System | None:
    """The structured dual; None if a part of the problem has no symbolic rule."""
    # SymPy is imported on use.
    from cvxkernel.formatting.structured.algebra import UnsupportedError
    from cvxkernel.formatting.structured.derivation import derive_system

    try:
        return derive_system(problem, model, uses_closed_forms)
    except (UnsupportedError, RecursionError):
        return None


class ProblemFormatter:
    def __init__(self, problem: cp.Problem, model: Model, program: DualProgram) -> None:
        self.problem, self.model, self._numerical = problem, model, DualFormatter(model, program)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "system"}

    @cached_property
    def system(self) -> System | None:
        return try_derive_system(self.problem, self.model, uses_closed_forms=True)

    def _make_sheet(self, is_latex: bool) -> Sheet | None:
        from cvxkernel.formatting.structured.sheet import Sheet

        return None if self.system is None else Sheet(self.system, is_latex)

    def format_dual(self, is_latex: bool) -> str:
        notation = Notation(is_latex, self.model.statement.symbols)
        if self._is_plain() or (sheet := self._make_sheet(is_latex)) is None:
            return notation.join_sections(self._numerical.list_dual_sections(notation))
        return notation.join_sections(sheet.list_dual_sections(self.model.statement.sense > 0))

    def format_conditions(self, is_latex: bool) -> str:
        notation, sheet = (
            Notation(is_latex, self.model.statement.symbols),
            self._make_sheet(is_latex),
        )
        if sheet is None:
            return notation.join_sections(self._numerical.list_condition_sections(notation))
        return notation.join_sections(sheet.list_condition_sections())

    def _is_plain(self) -> bool:
        """Whether it is the paper's (P) for a linear model, with no symbol to keep.

        Only the numerical dual writes such a model with its kernel, K = XX'.
        """
        standard, problem, statement = self.model.standard, self.problem, self.model.statement
        if standard is None or not standard.is_linear or standard.is_rewritten:
            return False
        form, calls = standard.form, statement.loss_calls
        if form.A is not None or len(form.blocks) > 1 or form.q.size > 1 or len(calls) > 1:
            return False
        nodes = _cvxpy.iterate_nodes(statement.objective)
        return (
            not problem.parameters()
            and not any(call.params for call in calls)
            and all(variable.ndim <= 1 for variable in problem.variables())
            and all(np.all(term.weight) for term in statement.terms)
            and not any(isinstance(node, KernelQuad | cp.sum_largest | cp.max) for node in nodes)
        )
