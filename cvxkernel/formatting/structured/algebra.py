"""Formulas in arrays: SymPy expressions that act entry by entry, and operations that do not.

Sums, products and powers broadcast as in NumPy. A formula may therefore have a smaller shape than
the array that it stands for, so each other operation records the shape of its operand.
"""

from __future__ import annotations

import itertools
import math
from enum import Enum, auto
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

type Shape = tuple[int, ...]
type Formula = Any  # a sympy.Expr; SymPy has no type annotations

ALL_AXES = -1
_MAX_DENOMINATOR = 10**5  # of a number that is read as a fraction
_NUMBER_TOLERANCE = 1e-14  # the relative rounding error that such a fraction may differ by


class UnsupportedError(Exception):
    """The problem has an atom, a cone or a size for which there is no symbolic rule."""


class Role(Enum):
    """The kinds of symbol, in the order of the factors of a product."""

    PARAMETER = auto()
    DATA = auto()
    KERNEL = auto()
    OPERATOR = auto()
    MULTIPLIER = auto()
    KERNEL_MULTIPLIER = auto()
    VARIABLE = auto()
    FUNCTION = auto()  # an abbreviation of its context, such as K c + b


class NamedArray(sympy.Dummy):
    """A named array. Arrays that share a `stem` are numbered when they are printed.

    `origin` is the cvxpy leaf, `Gram` or `Selection` that it stands for, and `context` the formula
    that it belongs to.
    """

    is_user_named = False
    is_symmetric = False
    value: Any = None
    origin: Any = None
    context: Formula = None
    role: Role
    dims: Shape
    stem: str

    def _eval_power(self, exponent: Formula) -> Formula:
        if self.role is Role.DATA and exponent.is_Integer:
            if self._has_only(-1, 1):
                return self if exponent % 2 else sympy.S.One
            if exponent > 0 and self._has_only(0, 1):
                return self
        return None

    def _eval_Abs(self) -> Formula:
        return sympy.S.One if self.role is Role.DATA and self._has_only(-1, 1) else None

    def _has_only(self, *entries: int) -> bool:
        return isinstance(self.value, np.ndarray) and bool(np.isin(self.value, entries).all())


def make_symbol(stem: str, role: Role, dims: Shape, value: Any = None, **fields: Any) -> NamedArray:
    is_positive = isinstance(value, np.ndarray) and bool((value > 0).all())
    symbol = NamedArray(stem, real=True, positive=is_positive or None)
    fields |= {"stem": stem, "role": role, "dims": tuple(map(int, dims)), "value": value}
    if role is Role.DATA and isinstance(value, np.ndarray) and value.ndim == 2:
        fields["is_symmetric"] = np.array_equal(value, value.T)
    for name, field in fields.items():
        setattr(symbol, name, field)
    return symbol


def convert_number(value: float) -> Formula:
    """An exact number, so that like addends cancel."""
    if not math.isfinite(value):
        raise UnsupportedError
    simple = Fraction(value).limit_denominator(_MAX_DENOMINATOR)
    is_simple = abs(simple - value) <= _NUMBER_TOLERANCE * abs(value)
    return sympy.Rational(simple if is_simple else Fraction(repr(float(value))))


class Operation(sympy.Function):
    is_real, is_number = True, False

    @property
    def dims(self) -> Shape:
        return _broadcast_dims(self.args)


def get_dims(formula: Formula) -> Shape:
    is_shaped = isinstance(formula, NamedArray | Operation)
    return formula.dims if is_shaped else _broadcast_dims(formula.args)


def _broadcast_dims(formulas: tuple[Formula, ...]) -> Shape:
    return np.broadcast_shapes(*map(get_dims, formulas))


def read_shape(shape: Formula) -> Shape:
    return tuple(map(int, shape))


def expand_products(formula: Formula) -> Formula:
    """Distribute the outermost products over sums."""
    if formula.is_Add:
        return sympy.Add(*map(expand_products, formula.args))
    if not formula.is_Mul:
        return formula
    factors = [sympy.Add.make_args(expand_products(factor)) for factor in formula.args]
    return sympy.Add(*itertools.starmap(sympy.Mul, itertools.product(*factors)))


def has_unknowns(formula: Formula) -> bool:
    return any(x.role.value >= Role.MULTIPLIER.value for x in formula.free_symbols)


def _is_negated(formula: Formula) -> bool:
    return all(addend.as_coeff_Mul()[0] < 0 for addend in sympy.Add.make_args(formula))


def _split_scalar(formula: Formula) -> tuple[Formula, Formula]:
    """(scalar, rest) whose product is the formula."""
    factors = sympy.Mul.make_args(expand_products(formula))
    scalar = sympy.Mul(*(x for x in factors if get_dims(x) == ()))
    return scalar, sympy.Mul(*(x for x in factors if get_dims(x) != ()))


class Maximum(Operation):
    """The entrywise maximum."""

    @classmethod
    def eval(cls, *args: Formula) -> Formula:
        kept = list(dict.fromkeys(args))
        for x in args:
            if x != 0 and x in kept and (opposite := expand_products(-x)) in kept:
                kept = [sympy.Abs(x), *(y for y in kept if y not in (x, opposite))]
        if any(x != 0 and x.is_nonnegative for x in kept):
            kept = [x for x in kept if x != 0]
        return kept[0] if len(kept) == 1 else cls(*kept) if len(kept) < len(args) else None

    def _eval_is_nonnegative(self) -> bool | None:
        return any(x.is_nonnegative for x in self.args) or None


class RelativeEntropy(Operation):
    """RelativeEntropy(x, w) is x log(x / w), and 0 at x = 0."""

    @classmethod
    def eval(cls, x: Formula, w: Formula) -> Formula:
        return -sympy.log(w) if x == 1 else None


class Call(Operation):
    """Call(function, *args) applies an entrywise function that is printed by its name."""


class Column(Operation):
    """A vector as a matrix of one column, which broadcasts along the rows."""

    @classmethod
    def eval(cls, x: Formula) -> Formula:
        if x.is_Add or x.is_Mul:
            return x.func(*map(cls, x.args))
        return None if get_dims(x) else x

    @property
    def dims(self) -> Shape:
        return *get_dims(self.args[0]), 1


class Transpose(Operation):
    """Transpose(x, shape of x)."""

    @classmethod
    def eval(cls, x: Formula, shape: Formula) -> Formula:
        if len(shape) < 2 or is_symmetric(x):
            return x
        return x.args[0] if isinstance(x, cls) else None

    @property
    def dims(self) -> Shape:
        return read_shape(self.args[1])[::-1]


class Symmetric(Operation):
    """Symmetric(x, shape of x) is (x + x') / 2."""

    @classmethod
    def eval(cls, x: Formula, shape: Formula) -> Formula:
        addends = sympy.Add.make_args(expand_products(x))
        kept, others = sympy.sift(addends, is_symmetric, binary=True)
        if not others:
            return x
        scalar, rest = _split_scalar(sympy.Add(*others))
        return sympy.Add(*kept) + scalar * cls(rest, shape) if kept or scalar != 1 else None

    @property
    def dims(self) -> Shape:
        return read_shape(self.args[1])


def is_symmetric(formula: Formula) -> bool:
    """Whether it is a scalar, or a square matrix that is known to be symmetric."""
    if get_dims(formula) == () or isinstance(formula, Symmetric):
        return True
    if isinstance(formula, NamedArray):
        return formula.is_symmetric
    return not isinstance(formula, Operation) and all(map(is_symmetric, formula.args))


class Semidefinite(Operation):
    """The statement x >> 0, as the context of its multiplier."""


class Spectral(Operation):
    """Spectral(x, shape of x) is a function of the eigenvalues or singular values of x."""

    title: str

    @property
    def dims(self) -> Shape:
        return ()


class LogDet(Spectral):
    title = "logdet"


class LambdaMax(Spectral):
    title = "lambda_max"


class SpectralNorm(Spectral):
    @classmethod
    def eval(cls, x: Formula, shape: Formula) -> Formula:
        return cls(-x, shape) if _is_negated(x) else None


class SigmaMax(SpectralNorm):
    title = "sigma_max"


class NuclearNorm(SpectralNorm):
    pass


class Product(Operation):
    """Product(left, right, shape of left, shape of right) is a matrix product."""

    @classmethod
    def eval(cls, left: Formula, right: Formula, *shapes: Formula) -> Formula:
        (a, left_rest), (b, right_rest) = _split_scalar(left), _split_scalar(right)
        if a * b == 0:
            return sympy.S.Zero
        return None if a == b == 1 else a * b * cls(left_rest, right_rest, *shapes)

    @property
    def dims(self) -> Shape:
        return read_shape(self.args[2])[:-1] + read_shape(self.args[3])[1:]


class Quadratic(Operation):
    """Quadratic(K, x, shape of x) is x'Kx, summed over the columns of x, for a semidefinite K."""

    is_nonnegative = True

    @classmethod
    def eval(cls, matrix: Formula, x: Formula, shape: Formula) -> Formula:
        scalar, rest = _split_scalar(x)
        return None if scalar == 1 else scalar**2 * cls(matrix, rest, shape)

    @property
    def dims(self) -> Shape:
        return ()


class Apply(Operation):
    """Apply(operator, x), for an operator whose `dims` and `input_dims` are those of its sides."""

    @classmethod
    def eval(cls, operator: Formula, x: Formula) -> Formula:
        scalar, rest = _split_scalar(x)
        return None if scalar == 1 else scalar * cls(operator, rest)

    @property
    def dims(self) -> Shape:
        return self.args[0].dims


class Adjoint(Apply):
    @property
    def dims(self) -> Shape:
        return self.args[0].input_dims


class Reduction(Operation):
    """Reduction(x, shape of x, axis, *options)."""

    @property
    def operand_dims(self) -> Shape:
        return read_shape(self.args[1])

    @property
    def axis(self) -> int:
        return int(self.args[2])

    @property
    def dims(self) -> Shape:
        return () if self.axis == ALL_AXES else (self.operand_dims[1 - self.axis],)


class Total(Reduction):
    @classmethod
    def eval(cls, x: Formula, shape: Formula, axis: Formula) -> Formula:
        if not get_dims(x):
            return x * (sympy.prod(shape) if axis == ALL_AXES else shape[axis])
        number, rest = x.as_coeff_Mul()
        if number != 1:
            return number * cls(rest, shape, axis)
        scalar, rest = _split_scalar(x)
        if _is_negated(rest):
            scalar, rest = -scalar, -rest
        if scalar == 1 and sympy.count_ops(rest) >= sympy.count_ops(x):
            return None
        return scalar * cls(rest, shape, axis)


class Norm(Reduction):
    """Its option is the order."""

    is_nonnegative = True

    @classmethod
    def eval(cls, x: Formula, *options: Formula) -> Formula:
        return cls(-x, *options) if _is_negated(x) else None


class Largest(Reduction):
    """The sum of the largest entries. Its option is their number."""


class LogSumExp(Reduction):
    pass


def normalize_axis(axis: Any, shape: Shape) -> int:
    """0 or 1 for one axis of a matrix, and otherwise ALL_AXES."""
    if isinstance(axis, tuple):
        raise UnsupportedError
    return ALL_AXES if axis is None or len(shape) < 2 else int(axis) % 2


def restore_axis(formula: Formula, axis: int) -> Formula:
    """The result of a reduction along `axis`, aligned with its operand."""
    return Column(formula) if axis == 1 and len(get_dims(formula)) == 1 else formula


def reduce_broadcast(formula: Formula, source: Shape, target: Shape) -> Formula:
    """The adjoint of broadcasting from `target` to `source`."""
    if math.prod(source) == math.prod(target):
        return formula
    if math.prod(target) == 1:
        return Total(formula, source, ALL_AXES)
    axis = 1 if target == (source[0], 1) else 0
    return restore_axis(Total(formula, source, axis), axis)
