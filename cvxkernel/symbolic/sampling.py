"""Random values of y and the parameters, and the loss at them in numerical and symbolic form."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import sympy as sp

from cvxkernel._arrays import Array
from cvxkernel.errors import CvxKernelError, ModelError
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.symbolic.case import Y
from cvxkernel.symbolic.source import LossSource
from cvxkernel.symbolic.tracing import Trace
from cvxkernel.symbolic.translation import SymbolicFunction, TranslationError, translate_loss

type Point = dict[sp.Symbol, float]

_TARGETS = 0.7, -1.3, 2.6, -0.4, 0.15, 9.0, -5.0  # both signs, within and beyond 1
_DEFAULT_MAGNITUDE = 0.5  # of a parameter that is 0 or has no value; valid for a fraction too
_NEAR_RATIO, _FAR_RATIO = 1.03, 8.0  # the largest factors between a sample and its center
_SAMPLE_COUNT, _MAX_ATTEMPT_COUNT = 10, 40
_MAX_COLUMN_COUNT = 8
_TRACED_ROW_COUNT = 3  # differs from a sample's two rows, which exposes a dependence on len(y)
_SECOND_ROW_FACTOR = 0.83  # another target in the second row exposes a dependence on mean(y)


class Sample(NamedTuple):
    """The loss of one row at the values of the symbols."""

    point: Point
    function: ScalarFunction


class TracedLoss(NamedTuple):
    """A loss in symbols with assumptions, which `plain_forms` maps back to plain ones.

    It is valid while each of `branch_differences` keeps its sign. For labels, `opposite` is the
    loss of the other label.
    """

    function: SymbolicFunction
    opposite: SymbolicFunction | None
    values: Point
    plain_forms: dict[sp.Symbol, sp.Expr]
    branch_differences: list[sp.Expr]


def get_representative_value(value: Any) -> float | None:
    """The value of a parameter, or of one of its rows; None unless it is numeric."""
    if isinstance(value, cp.Expression) or value is None:
        value = 0.0 if value is None or value.value is None else value.value
    if callable(value):
        return None
    array = np.asarray(value, dtype=object if isinstance(value, list | tuple) else None).ravel()
    first = array[0] if array.size else None
    is_number = isinstance(first, int | float | np.integer | np.floating)
    return float(first) if is_number and np.isfinite(first) else None  # type: ignore[arg-type]


def list_symbolic_subsets(source: LossSource) -> list[list[str]]:
    """The sets of parameters to try as symbols, largest first."""
    names = [
        name
        for name in source.parameter_names
        if name not in source.fixed_params
        and not isinstance(source.defaults.get(name), bool)
        and (name not in source.defaults or source.defaults[name] is not None)
        and get_representative_value(source.defaults.get(name)) is not None
    ]
    subsets = [names, *([k for k in names if k != name] for name in names)]
    subsets.append([name for name in names if name not in source.defaults])
    return list(map(list, dict.fromkeys(map(tuple, subsets))))


class Sampler:
    """Samples a loss whose parameters `symbolic_names` are symbols."""

    def __init__(
        self, source: LossSource, symbolic_names: list[str], reserved_names: tuple[str, ...] = ()
    ) -> None:
        self.source, self.rng = source, np.random.default_rng(0)
        self.first_error: Exception | None = None
        self.symbols = {
            name: sp.Symbol(_avoid_reserved_name(name, reserved_names)) for name in symbolic_names
        }
        self.default_values = {
            symbol: get_representative_value(source.defaults.get(name)) or 0.0
            for name, symbol in self.symbols.items()
        }
        self.target_symbols: list[sp.Symbol] = []

    def has_value(self, name: str) -> bool:
        value = self.source.defaults.get(name)
        return (value.value if isinstance(value, cp.Expression) else value) is not None

    def get_center(self) -> Point:
        """The values of the parameters around which samples are drawn."""
        return {s: value or _DEFAULT_MAGNITUDE for s, value in self.default_values.items()}

    def get_given_values(self) -> dict[str, Any]:
        """The parameters that are not symbols."""
        values = self.source.defaults | self.source.fixed_params
        return {name: value for name, value in values.items() if name not in self.symbols}

    def list_bound_differences(self) -> list[sp.Expr]:
        """Expressions whose signs state the symbols' assumed signs and declared ranges."""
        differences = [sign * symbol for symbol, sign in self.get_signs().items()]
        for name, symbol in self.symbols.items():
            ends = self.source.ranges.get(name, ())
            differences += [symbol - sp.nsimplify(end) for end in ends if np.isfinite(end)]
        return differences

    def draw_samples(self) -> list[Sample]:
        """Valid samples. The first is near the loss's own values. Finds the shape of y."""
        column_counts = {"bounds": [2], "real": range(1, _MAX_COLUMN_COUNT + 1)}
        for column_count in column_counts.get(self.source.targets, [1]):
            names = ["y"] if column_count == 1 else [f"y{k}" for k in range(column_count)]
            self.target_symbols = sp.symbols(names)
            if first := next(self._generate_samples(_NEAR_RATIO, 2 * len(_TARGETS)), None):
                others = self._generate_samples(_FAR_RATIO, _MAX_ATTEMPT_COUNT)
                return [first, *itertools.islice(others, _SAMPLE_COUNT)]
        if isinstance(self.first_error, CvxKernelError):
            raise self.first_error
        raise ModelError(
            f"The loss {self.source.name} cannot be evaluated for arbitrary targets: "
            f"{self.first_error!r}. Pass data that vary by row as y or as parameters."
        ) from self.first_error

    def _generate_samples(self, ratio: float, attempt_count: int) -> Iterator[Sample]:
        for target in itertools.islice(itertools.cycle(_TARGETS), attempt_count):
            is_labels = self.source.targets == "labels"
            targets = {
                symbol: np.sign(target) if is_labels else target + index
                for index, symbol in enumerate(self.target_symbols)
            }
            point = self.perturb_point(self.get_center(), ratio) | self.perturb_point(targets)
            if sample := self.build_sample(point):
                yield sample

    def perturb_point(self, point: Point, ratio: float = _NEAR_RATIO) -> Point:
        labels = self.target_symbols if self.source.targets == "labels" else []
        return {
            symbol: float(value if symbol in labels else value * ratio ** self.rng.uniform(-1, 1))
            for symbol, value in point.items()
        }

    @np.errstate(all="ignore")
    def build_sample(self, point: Point) -> Sample | None:
        """None if the loss refuses the values."""
        y = self._build_targets(point, 2)
        y[1] *= -1 if self.source.targets == "labels" else _SECOND_ROW_FACTOR
        try:
            function = self.source.build_function(y, self.build_params(point))
        except Exception as error:  # a definition can refuse a value in any way
            self.first_error = self.first_error or error
            return None
        function = function.select_rows(np.array([0]))
        return Sample(point, function) if np.all(np.less_equal(*function.domain)) else None

    def _build_targets(self, point: Point, row_count: int) -> Array:
        y = np.tile([point[symbol] for symbol in self.target_symbols], (row_count, 1))
        return y[:, 0] if len(self.target_symbols) == 1 else y

    def build_params(self, point: Point) -> dict[str, Any]:
        values = {name: point[symbol] for name, symbol in self.symbols.items()}
        return self.source.defaults | self.source.fixed_params | values

    def get_signs(self) -> dict[sp.Symbol, int]:
        """The sign that each symbol is assumed to have, if any."""
        signs = {symbol: -1 if value < 0 else 1 for symbol, value in self.default_values.items()}
        return signs | dict.fromkeys(self.target_symbols * (self.source.targets == "counts"), 1)

    def trace_loss(self, point: Point) -> TracedLoss:
        signs, is_labels = self.get_signs(), self.source.targets == "labels"
        assumed = {symbol: sp.Symbol(symbol.name, real=True) for symbol in point} | {
            symbol: sp.Symbol(symbol.name, positive=sign > 0, negative=sign < 0, real=True)
            for symbol, sign in signs.items()
        }
        values = {assumed[symbol]: value for symbol, value in point.items()}
        trace = Trace({s: v for s, v in values.items() if not (is_labels and s == Y)})
        y, params = self._build_targets(point, _TRACED_ROW_COUNT), self.build_params(point)
        params |= {name: trace.wrap(params[name]) for name in self.symbols}

        def translate(targets: Array) -> SymbolicFunction:
            try:
                expression = self.source.build_expression(trace.wrap(targets), params)
            except Exception as error:
                raise TranslationError(f"it raised {error!r} for three equal targets") from error
            return translate_loss(expression, trace)

        function, opposite = translate(y), translate(-y) if is_labels else None
        constants = trace.opaque_constants
        plain_forms = {new: old for old, new in assumed.items()} | {
            symbol: sp.Float(repr(value)) for symbol, value in constants.items()
        }
        return TracedLoss(
            function, opposite, values | constants, plain_forms, trace.branch_differences
        )


def _avoid_reserved_name(name: str, reserved_names: tuple[str, ...]) -> str:
    is_reserved = name in reserved_names or re.fullmatch(r"[pyz]\d*", name)
    return f"{name}_" if is_reserved else name
