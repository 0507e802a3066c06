"""The model of a problem, read once for each setting of its Parameters."""

from __future__ import annotations

import copy
import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import cvxpy as cp

from cvxkernel.errors import InputTypeError, translate_recursion_error
from cvxkernel.functions.expression_utils import are_structurally_equal, get_constant_value
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.dual_program import DualRecovery, parse_dual_program
from cvxkernel.parsing.general import parse_general_form
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.parsing.norms import NormRecovery, parse_norm_problem
from cvxkernel.parsing.standard import parse_standard_form
from cvxkernel.parsing.standard_recovery import NotStandardError, StandardRecovery
from cvxkernel.parsing.statement import Statement, parse_statement


@dataclass(eq=False)
class Model:
    """A problem's statement, and its standard form or else the reason why it has none.

    A problem without one may still be solved through standard forms, which `indirect` describes.
    """

    statement: Statement
    standard: StandardRecovery | None
    unsupported_reason: str
    parameters: list[cp.Parameter]
    settings: list[Any]
    grams: dict[int, Gram] = field(default_factory=dict)
    indirect: DualRecovery | NormRecovery | None = None

    @property
    def is_native(self) -> bool:
        """Whether the native solver can take the problem."""
        return self.standard is not None or self.indirect is not None

    @cached_property
    @translate_recursion_error()
    def general(self) -> GeneralRecovery:
        return parse_general_form(self.statement)

    @property
    def recovery(self) -> StandardRecovery | GeneralRecovery:
        return self.standard or self.general


_MODELS: WeakKeyDictionary[cp.Problem, Model] = WeakKeyDictionary()
_LOCK = threading.Lock()


@translate_recursion_error()
def parse_problem(problem: cp.Problem) -> Model:
    if not isinstance(problem, cp.Problem):
        raise InputTypeError(f"problem must be a cp.Problem, not {type(problem).__name__}.")
    settings = [get_constant_value(parameter) for parameter in problem.parameters()]
    with _LOCK:
        cached = _MODELS.get(problem)
    if cached is not None and are_structurally_equal(cached.settings, settings):
        return cached
    grams = cached.grams if cached else {}
    statement = parse_statement(problem, grams)
    standard, indirect, unsupported_reason = None, None, ""
    try:
        indirect = parse_norm_problem(statement) or parse_dual_program(statement)
        standard = None if indirect else parse_standard_form(statement)
    except NotStandardError as error:
        unsupported_reason = str(error)
    model = Model(
        statement,
        standard,
        unsupported_reason,
        problem.parameters(),
        copy.deepcopy(settings),
        grams,
        indirect,
    )
    with _LOCK:
        _MODELS[problem] = model
    return model
