"""The steps of `RowwiseLoss.derive_conjugate`: trace, apply the rules, verify and format."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import sympy as sp

from cvxkernel._arrays import Array
from cvxkernel.errors import CvxKernelError, ModelError
from cvxkernel.symbolic.conditions import (
    balance_condition,
    build_sign_condition,
    check_conditions,
    remove_redundant_conditions,
)
from cvxkernel.symbolic.formula import RowwiseConjugateFormula
from cvxkernel.symbolic.printing import format_row_latex, format_row_text
from cvxkernel.symbolic.region import NoClosedFormError, Region
from cvxkernel.symbolic.row_nodes import (
    COLUMN_COUNT,
    P_ENTRY,
    ROW_LOSS,
    Y_ENTRY,
    Z_ENTRY,
    RowSum,
    RowSupremum,
    list_entry_symbols,
)
from cvxkernel.symbolic.row_rules import RowCase, derive_row_case
from cvxkernel.symbolic.row_translation import translate_row_loss
from cvxkernel.symbolic.row_verification import (
    RowSample,
    evaluate_first_row,
    verify_row_case,
    verify_row_function,
)
from cvxkernel.symbolic.sampling import Point, Sampler, list_symbolic_subsets
from cvxkernel.symbolic.source import LossSource
from cvxkernel.symbolic.tracing import Trace
from cvxkernel.symbolic.translation import TranslationError

_TRACED_SHAPE = 3, 13  # 13 is rare as a literal, so that constant is read as m
_SAMPLE_SHAPES = (2, 3), (2, 6), (2, 13)  # other shapes expose a dependence on Y.shape
_SAMPLE_RATIOS = 1.0, 1.5, 8.0  # the largest factors between a parameter and its default
_MIN_SAMPLE_COUNT = 3
_MAX_COLUMN_COUNT = 64  # that is tried for a loss whose data fix the number of columns
_RESERVED_NAMES = "j", "m", "p_j", "y_j", "z_j"


def derive_row_formula(source: LossSource) -> RowwiseConjugateFormula:
    """The formula with as many symbolic parameters as possible. The others keep their values."""
    for names in list_symbolic_subsets(source):
        derivation = _RowDerivation(source, names)
        with suppress(TranslationError):
            return derivation.build_formula(derivation.derive_case())
    derivation.require_independent_rows()
    return derivation.build_formula(_build_definition(ROW_LOSS, ()))


def _build_definition(function: sp.Expr, conditions: tuple[sp.Basic, ...]) -> RowCase:
    return RowCase(RowSupremum(RowSum(P_ENTRY * Z_ENTRY) - function), (), conditions)


class _RowDerivation:
    def __init__(self, source: LossSource, names: list[str]) -> None:
        self.source, self.sampler = source, Sampler(source, names, _RESERVED_NAMES)
        self.rng, self.center = self.sampler.rng, self.sampler.get_center()

    def derive_case(self) -> RowCase:
        """The closed form if the rules give one that is verified, and else the definition."""
        point = self.sampler.perturb_point(self.center)
        function, conditions = self._trace_function(point)
        samples = list(self._generate_samples(conditions))
        if len(samples) < _MIN_SAMPLE_COUNT or not all(
            verify_row_function(function, sample, self.rng) for sample in samples
        ):
            raise TranslationError("no expression in one row's z, y and parameters was verified")
        # A `ModelError` means that there is no numerical conjugate to compare with.
        with suppress(NoClosedFormError, ModelError):
            case = derive_row_case(function, Region(point | {COLUMN_COUNT: _TRACED_SHAPE[1]}))
            merged = remove_redundant_conditions([*conditions, *case.conditions])
            samples = [x for x in samples if check_conditions(merged, x.point)]
            if len(samples) >= _MIN_SAMPLE_COUNT and all(self._verify(case, x) for x in samples):
                return replace(case, conditions=merged)
        return _build_definition(function, conditions)

    def build_formula(self, case: RowCase) -> RowwiseConjugateFormula:
        given_values = self.sampler.get_given_values()
        condition = sp.And(*map(balance_condition, case.conditions))
        expression = case.expression
        if case.conditions:
            expression = sp.Piecewise((expression, condition), (sp.nan, sp.true), evaluate=False)
        return RowwiseConjugateFormula(
            expression,
            condition,
            not case.value.has(RowSupremum),
            format_row_text(self.source, case, given_values),
            format_row_latex(case, given_values),
        )

    @np.errstate(all="ignore")
    def require_independent_rows(self) -> None:
        """Raise unless the loss is valid for some number of columns, and reads one row only."""
        errors, params = [], self.sampler.build_params(self.center)
        for column_count in range(2, _MAX_COLUMN_COUNT + 1):
            y, z = self._draw_targets((3, column_count)), self.rng.uniform(size=(3, column_count))
            try:
                first, second = (
                    evaluate_first_row(self.source.build_expression(y[rows], params), z[rows])
                    for rows in ([0, 1], [0, 2])
                )
            except (ValueError, IndexError, CvxKernelError) as error:
                errors.append(error)
                continue
            if not np.isclose(first, second, equal_nan=True):
                raise ModelError(f"In the loss {self.source.name}, a value depends on another row.")
            return
        raise next((x for x in errors if isinstance(x, CvxKernelError)), None) or ModelError(
            f"The loss {self.source.name} cannot be evaluated for arbitrary targets: {errors[0]!r}."
        )

    def _draw_targets(self, shape: tuple[int, int]) -> Array:
        if self.source.targets == "one_hot":
            return self.rng.dirichlet(np.ones(shape[1]), shape[0])
        y = self.rng.normal(size=shape)
        return {"labels": np.sign(y), "counts": np.abs(y)}.get(self.source.targets, y)

    def _trace_function(self, point: Point) -> tuple[sp.Expr, tuple[sp.Basic, ...]]:
        """The loss of one row, and the conditions on the parameters under which it was read."""
        row_count, column_count = _TRACED_SHAPE
        row = self.rng.dirichlet(np.ones(column_count))  # distinct values identify the columns
        targets = dict(zip(list_entry_symbols(Y_ENTRY, column_count), row.tolist(), strict=True))
        trace = Trace(
            point | targets | {COLUMN_COUNT: column_count, 1 / COLUMN_COUNT: 1 / column_count}
        )
        params: dict[str, Any] = self.sampler.build_params(point)
        params |= {name: trace.wrap(params[name]) for name in self.sampler.symbols}
        y = trace.wrap(np.tile(row, (row_count, 1)))
        try:
            expression = self.source.build_expression(y, params)
        except Exception as error:  # a definition can refuse a value in any way
            raise TranslationError(f"it raised {error!r}") from error
        function = translate_row_loss(expression, trace)
        constants = {symbol: sp.Float(repr(x)) for symbol, x in trace.opaque_constants.items()}
        differences = self.sampler.list_bound_differences()
        differences += [x.xreplace(constants) for x in trace.branch_differences]
        if sp.Tuple(function, *differences).has(*targets):
            raise TranslationError("it compares or combines the columns of y")
        values = point | {COLUMN_COUNT: column_count}
        conditions = [build_sign_condition(x, values) for x in differences if x.free_symbols]
        return function.xreplace(constants), remove_redundant_conditions(conditions)

    def _generate_samples(self, conditions: tuple[sp.Basic, ...]) -> Iterator[RowSample]:
        for shape, ratio in product(_SAMPLE_SHAPES, _SAMPLE_RATIOS):
            y = self._draw_targets(shape)
            if self.source.targets == "one_hot" and ratio == 1:
                y = np.eye(shape[1])[y.argmax(axis=1)]
            point = self.sampler.perturb_point(self.center, ratio) | {COLUMN_COUNT: shape[1]}
            point |= dict(zip(list_entry_symbols(Y_ENTRY, shape[1]), y[0].tolist(), strict=True))
            if check_conditions(conditions, point):
                try:
                    expression = self.source.build_expression(y, self.sampler.build_params(point))
                except Exception:  # a definition can refuse a value in any way
                    continue
                yield RowSample(point, y, expression)

    def _verify(self, case: RowCase, sample: RowSample) -> bool:
        function = self.source.build_function(sample.y, self.sampler.build_params(sample.point))
        return verify_row_case(case, sample, function, self.rng)
