"""The steps of `Loss.derive_conjugate`: sample, trace, derive, verify and format."""

import time
from dataclasses import replace

import sympy as sp

from cvxkernel.errors import CvxKernelError, InputError, InputTypeError, ModelError, SolverError
from cvxkernel.symbolic.case import PLAIN_SYMBOLS, Case, Row, Y, derive_case
from cvxkernel.symbolic.conditions import (
    balance_condition,
    build_sign_condition,
    check_conditions,
    move_to_boundary,
    remove_redundant_conditions,
)
from cvxkernel.symbolic.formula import ConjugateFormula
from cvxkernel.symbolic.nodes import P, Supremum
from cvxkernel.symbolic.printing import format_latex, format_text
from cvxkernel.symbolic.sampling import Point, Sample, Sampler, TracedLoss, list_symbolic_subsets
from cvxkernel.symbolic.source import LossSource
from cvxkernel.symbolic.translation import TranslationError
from cvxkernel.symbolic.verification import requires_search, verify_case
from cvxkernel.symbolic.worker import call_with_deadline

_MAX_CASE_COUNT = 4  # a formula with more is not readable; it then covers fewer values
_MIN_SAMPLE_COUNT = 4  # at which a case is verified; nearby samples make up the number
_MAX_FAST_ROW_COUNT = 20  # a case with more rows is verified at the least number of samples
_MAX_NEARBY_ATTEMPT_COUNT = 20


def derive_formula(source: LossSource, timeout: float) -> ConjugateFormula:
    """The formula with as many symbolic parameters as possible. The others keep their values."""
    deadline = time.time() + timeout
    for subset in list_symbolic_subsets(source):
        try:
            return _Derivation(Sampler(source, subset), deadline).build_formula()
        except TranslationError as error:
            last_error: CvxKernelError = ModelError(
                f"The loss {source.name} has no formula: {error}."
            )
        except InputTypeError as error:
            missing = [name for name in subset if name not in source.defaults]
            last_error = error
            if missing:  # it was tried as a number
                last_error = InputTypeError(f"{source.name} needs the parameter {missing[0]}=.")
        except (InputError, ModelError) as error:
            last_error = error
    raise last_error


class _Derivation:
    def __init__(self, sampler: Sampler, deadline: float) -> None:
        self.sampler, self.deadline, self.has_timed_out = sampler, deadline, False
        self.samples = sampler.draw_samples()
        self.default_sample = sampler.build_sample(self.samples[0].point | sampler.default_values)
        self.check_samples = [*filter(None, [self.default_sample]), *self.samples]

    def derive_cases(self) -> list[Case]:
        """Cases that cover the samples, and the loss's own values."""
        cases: list[Case] = []
        for sample in self.samples:
            if len(cases) < _MAX_CASE_COUNT and not _is_covered(sample, cases):
                cases.append(self._include_boundaries(self._derive_case(sample), sample.point))
        if self.default_sample is None or _is_covered(self.default_sample, cases):
            return cases
        # The values are on a boundary at which the formula changes, as u = 1 is for a power.
        source, point = self.sampler.source, self.default_sample.point
        violated = sp.Tuple(*(x for x in cases[0].conditions if not check_conditions([x], point)))
        symbols = self.sampler.symbols
        fixed = {name: point[symbol] for name, symbol in symbols.items() if violated.has(symbol)}
        if not fixed or not all(map(self.sampler.has_value, fixed)):
            return cases
        source = replace(source, fixed_params=source.fixed_params | fixed)
        derivation = _Derivation(
            Sampler(source, [k for k in symbols if k not in fixed]), self.deadline
        )
        equalities = [sp.Eq(symbols[k], sp.nsimplify(v, rational=True)) for k, v in fixed.items()]
        return cases + [_add_conditions(case, equalities) for case in derivation.derive_cases()]

    def build_formula(self) -> ConjugateFormula:
        cases = self.derive_cases()
        source = self.sampler.source
        given_values = self.sampler.get_given_values()
        is_closed_form = not any(case.expression.has(Supremum) for case in cases)
        conditions = [self._build_condition(case.conditions) for case in cases]
        guards = conditions if len(cases) > 1 else [self._build_guard(cases[0])]
        branches = [(case.expression, guard) for case, guard in zip(cases, guards, strict=True)]
        expression = cases[0].expression
        if guards != [sp.true]:
            expression = sp.Piecewise(*branches, (sp.nan, sp.true), evaluate=False)
        note = "" if is_closed_form else "No closed form was found"
        note += " within the timeout" * (self.has_timed_out and not is_closed_form)
        return ConjugateFormula(
            expression,
            sp.Or(*conditions),
            is_closed_form,
            format_text(source, cases, given_values, note),
            format_latex(source, cases, given_values),
        )

    def _derive_case(self, sample: Sample) -> Case:
        """The closed form if one is found and verified, and else the definition."""
        traced = self.sampler.trace_loss(sample.point)
        if closed := self._derive_closed_case(traced):
            closed = self._complete_case(closed, traced, sample.point)
            # The choice of a root's branch can depend on the sign of y without a record.
            signs = [build_sign_condition(y, sample.point) for y in self.sampler.target_symbols]
            for case in (closed, _add_conditions(closed, signs)):
                if all(verify_case(case, other) for other in self._list_samples(case, sample)):
                    return case
        label = () if traced.opposite is None else (sp.Eq(Y, int(traced.values[Y])),)
        definition = Case(P, (Row(traced.function.build_supremum(P)),), label)
        case = self._complete_case(definition, traced, sample.point)
        if all(self._verify_definition(case, other) for other in self._list_samples(case, sample)):
            return case
        raise TranslationError(
            "no expression in one row's z, y and parameters was verified. It may depend on other "
            "rows, as len(y) and y.mean() do, or on a function of y that NumPy does not compute"
        )

    def _verify_definition(self, case: Case, sample: Sample) -> bool:
        """Nested suprema take too long to evaluate, so they are compared with a second trace."""
        if not _is_nested(case):
            return verify_case(case, sample)
        traced = self.sampler.trace_loss(sample.point)
        supremum = traced.function.build_supremum(P)
        return supremum.xreplace(traced.plain_forms | PLAIN_SYMBOLS) == case.expression

    def _derive_closed_case(self, traced: TracedLoss) -> Case | None:
        try:
            return call_with_deadline(
                self.deadline, derive_case, traced.function, traced.opposite, traced.values
            )
        except TimeoutError:
            self.has_timed_out = True
            return None
        except OSError as error:
            raise SolverError(f"The conjugate could not be derived: {error}") from error
        except Exception:  # SymPy reports an unsupported input with many types of exception
            return None

    def _complete_case(self, case: Case, traced: TracedLoss, point: Point) -> Case:
        """The case in plain symbols, with the assumptions of its derivation as conditions."""
        case = case.substitute(traced.plain_forms | PLAIN_SYMBOLS)
        differences = self.sampler.list_bound_differences()
        differences += [x.xreplace(traced.plain_forms) for x in traced.branch_differences]
        return _add_conditions(
            case, [build_sign_condition(x, point) for x in differences if x.free_symbols]
        )

    def _list_samples(self, case: Case, center: Sample) -> list[Sample]:
        samples = [x for x in self.check_samples if check_conditions(case.conditions, x.point)]
        for _ in range(_MAX_NEARBY_ATTEMPT_COUNT):
            point = self.sampler.perturb_point(center.point)
            if len(samples) < _MIN_SAMPLE_COUNT and check_conditions(case.conditions, point):
                samples += filter(None, [self.sampler.build_sample(point)])
        # Without parameters, a loss of labels has two distinct samples.
        samples = list({tuple(x.point.values()): x for x in samples}.values())
        is_slow = requires_search(case.expression) or len(case.rows) > _MAX_FAST_ROW_COUNT
        return samples[:_MIN_SAMPLE_COUNT] if is_slow else samples

    def _include_boundaries(self, case: Case, point: Point) -> Case:
        """Make each inequality non-strict if the formula is verified on its boundary."""
        conditions = list(case.conditions)
        for index, condition in enumerate(case.conditions):
            boundary = move_to_boundary(condition, point)
            others = conditions[:index] + conditions[index + 1 :]
            if boundary and check_conditions(others, boundary):
                sample = self.sampler.build_sample(boundary)
                if sample and not _is_nested(case) and verify_case(case, sample):
                    conditions[index] = sp.Ge(*condition.args, evaluate=False)
        return replace(case, conditions=tuple(conditions))

    def _build_guard(self, case: Case) -> sp.Basic:
        """The conditions that the loss does not impose itself."""
        point = self.samples[0].point
        return self._build_condition(
            tuple(
                condition
                for condition in case.conditions
                if not isinstance(condition, sp.Ne)  # the formula divides by that expression
                and (
                    (beyond := move_to_boundary(condition, point, is_beyond=True)) is None
                    or self.sampler.build_sample(beyond)
                )
            )
        )

    @staticmethod
    def _build_condition(conditions: tuple[sp.Basic, ...]) -> sp.Basic:
        return sp.And(*map(balance_condition, conditions))


def _add_conditions(case: Case, conditions: list[sp.Basic]) -> Case:
    merged = remove_redundant_conditions([*conditions, *case.conditions])
    return replace(case, conditions=merged)


def _is_covered(sample: Sample, cases: list[Case]) -> bool:
    return any(check_conditions(case.conditions, sample.point) for case in cases)


def _is_nested(case: Case) -> bool:
    return any(node.args[1].has(Supremum) for node in case.expression.atoms(Supremum))
