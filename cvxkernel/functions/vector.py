"""Convex functions of a whole vector whose conjugates have a closed form, and cones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy import Expression
from scipy.special import rel_entr

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, RowData, flatten_column_major
from cvxkernel.functions.cones import ConeSet, make_cone_set
from cvxkernel.functions.epigraph import EpigraphBuilder, scale_expression
from cvxkernel.functions.sets import Box, ConvexSet, MatrixNormBall, NormBall, Simplex


class VectorFunction(ABC):
    """A function of a flat vector, with the two cvxpy forms that a scalar function has."""

    is_homogeneous = True

    @abstractmethod
    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression: ...

    @abstractmethod
    def build_conjugate_epigraph(
        self, p: Expression, q: None, builder: EpigraphBuilder
    ) -> Expression: ...

    @property
    @abstractmethod
    def domain(self) -> ConvexSet: ...

    @property
    @abstractmethod
    def conjugate_domain(self) -> ConvexSet: ...

    def evaluate(self, z: Array) -> float:
        """The value at a z in the domain."""
        return 0.0

    def evaluate_conjugate(self, p: Array) -> float:
        """The conjugate's value at a p in its domain."""
        return 0.0

    def scale(self, factor: float) -> VectorFunction:
        """factor * self, for a positive factor."""
        return self

    @property
    def recession_function(self) -> VectorFunction:
        """The limit of f(t z) / t as t grows."""
        return self


@dataclass(frozen=True, eq=False)
class AxisAtomFunction(VectorFunction):
    """sum(weight * atom(x)) for an atom such as a norm, over all of x or along an axis.

    `atom` is stored as a copy on a placeholder variable: it refers to no object of the user.
    """

    atom: Expression
    weight: RowData

    def __post_init__(self) -> None:
        object.__setattr__(self, "atom", _copy_onto_placeholders(self.atom))

    @property
    def is_homogeneous(self) -> bool:  # type: ignore[override]
        return not isinstance(self.atom, cp.log_sum_exp)

    @property
    def size(self) -> int:
        return self.atom.args[0].size

    @cached_property
    def indices(self) -> Array:
        """Row k lists the entries that are reduced to entry k of the atom."""
        entries = np.arange(self.size).reshape(self.atom.args[0].shape, order="F")
        return (
            entries.reshape(1, -1)
            if self.atom.size == 1
            else np.moveaxis(entries, self.atom.axis, -1).reshape(self.atom.size, -1)
        )

    @property
    def weights(self) -> Array:
        return np.broadcast_to(self.weight, self.atom.size)

    def _reshape_argument(self, x: Expression) -> Expression:
        shape = self.atom.args[0].shape
        return x if x.shape == shape else cp.reshape(x, shape, order="F")

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        result = self.atom.copy([self._reshape_argument(x)])
        return scale_expression(
            self.weight, cp.vec(result, order="F") if result.ndim > 1 else result
        )

    def build_conjugate_epigraph(
        self, p: Expression, q: None, builder: EpigraphBuilder
    ) -> Expression:
        return _RULES[_get_atom_type(self.atom)].build_conjugate(
            self.atom, self._reshape_argument(p), self.weight, builder
        )

    @property
    def domain(self) -> ConvexSet:
        return Box(self.size)

    @cached_property
    def conjugate_domain(self) -> ConvexSet:
        return _RULES[_get_atom_type(self.atom)].make_conjugate_domain(self)

    def evaluate(self, z: Array) -> float:
        return float(
            self.weights
            @ flatten_column_major(
                self.atom.numeric([z.reshape(self.atom.args[0].shape, order="F")])
            )
        )

    def evaluate_conjugate(self, p: Array) -> float:
        if self.is_homogeneous:
            return 0.0
        return float(rel_entr(p[self.indices], self.weights[:, None]).sum())

    def scale(self, factor: float) -> VectorFunction:
        return replace(self, weight=factor * self.weight)

    @property
    def recession_function(self) -> VectorFunction:
        if self.is_homogeneous:
            return self
        return replace(self, atom=cp.max(self.atom.args[0], axis=self.atom.axis))


def has_conjugate_rule(atom: Expression) -> bool:
    has_supported_shape = not getattr(atom, "keepdims", False) and atom.args[0].ndim <= 2
    return (
        has_supported_shape
        and _get_atom_type(atom) in _RULES
        and (not isinstance(atom, _cvxpy.Pnorm) or atom.p > 1)
    )


def _get_atom_type(atom: Expression) -> type:
    return _cvxpy.Pnorm if isinstance(atom, _cvxpy.Pnorm) else type(atom)


class _Rule(NamedTuple):
    """An atom's conjugate in cvxpy, and the same domain as a numerical set."""

    build_conjugate: Callable[[Expression, Expression, RowData, EpigraphBuilder], Expression]
    make_conjugate_domain: Callable[[AxisAtomFunction], ConvexSet]


def _make_dual_norm_rule(
    build_dual_norm: Callable[[Expression, Expression], Expression],
) -> Callable[..., Expression]:
    def build_conjugate(
        atom: Expression, p: Expression, weight: RowData, builder: EpigraphBuilder
    ) -> Expression:
        builder.require(build_dual_norm(atom, p) <= weight)
        return cp.Constant(0.0)

    return build_conjugate


def _compute_dual_exponent(atom: Expression) -> float:
    return 1.0 if isinstance(atom, cp.norm_inf) else 1 / (1 - 1 / float(atom.original_p))


def _build_dual_pnorm(atom: Expression, p: Expression) -> Expression:
    exponent = _compute_dual_exponent(atom)
    return cp.pnorm(p, exponent, atom.axis, approx=exponent == 2)


def _copy_onto_placeholders(node: Expression | cp.Constraint) -> Expression | cp.Constraint:
    """An atom or constraint of the same kind, shapes and data that shares no object with `node`."""
    placeholders = [cp.Variable(arg.shape) for arg in node.args]
    data = [cp.Constant(x.value) if isinstance(x, Expression) else x for x in node.get_data() or ()]
    return type(node)(*placeholders, *data)


def _build_max_conjugate(
    atom: Expression, p: Expression, weight: RowData, builder: EpigraphBuilder
) -> Expression:
    builder.require(p >= 0, cp.sum(p, axis=atom.axis) == weight)
    return cp.Constant(0.0)


def _build_log_sum_exp_conjugate(
    atom: Expression, p: Expression, weight: RowData, builder: EpigraphBuilder
) -> Expression:
    builder.require(cp.sum(p, axis=atom.axis) == weight)
    weights = np.broadcast_to(weight, atom.shape)
    return -cp.sum(cp.entr(p)) - float(
        np.sum(weights * np.log(np.where(weights > 0, weights, 1.0)))
    )


def _build_sum_largest_conjugate(
    atom: Expression, p: Expression, weight: RowData, builder: EpigraphBuilder
) -> Expression:
    axis: Any = getattr(atom, "axis", None)
    count = min(atom.k, p.size if axis is None else p.shape[axis])
    cap = weight if np.ndim(weight) == 0 else np.broadcast_to(np.expand_dims(weight, axis), p.shape)
    builder.require(p >= 0, p <= cap, cp.sum(p, axis=axis) == count * weight)
    return cp.Constant(0.0)


def _make_norm_ball(f: AxisAtomFunction) -> ConvexSet:
    return NormBall(f.size, f.indices, f.weights, _compute_dual_exponent(f.atom))


def _make_matrix_norm_ball(f: AxisAtomFunction) -> ConvexSet:
    is_nuclear = isinstance(f.atom, cp.sigma_max)
    return MatrixNormBall(f.size, f.atom.args[0].shape, float(f.weights[0]), is_nuclear)


def _make_simplex(f: AxisAtomFunction) -> ConvexSet:
    count, caps = min(getattr(f.atom, "k", 1), f.indices.shape[1]), np.empty(f.size)
    # With a count of 1 the sum implies the cap, which then only fixes the rows of weight 0.
    caps[f.indices] = (f.weights * (2 if count == 1 else 1))[:, None]
    return Simplex(f.size, 0.0, caps, indices=f.indices, totals=count * f.weights)


_RULES = {
    _cvxpy.Pnorm: _Rule(_make_dual_norm_rule(_build_dual_pnorm), _make_norm_ball),
    cp.norm_inf: _Rule(_make_dual_norm_rule(_build_dual_pnorm), _make_norm_ball),
    cp.normNuc: _Rule(
        _make_dual_norm_rule(lambda atom, p: cp.sigma_max(p)), _make_matrix_norm_ball
    ),
    cp.sigma_max: _Rule(
        _make_dual_norm_rule(lambda atom, p: cp.normNuc(p)), _make_matrix_norm_ball
    ),
    cp.max: _Rule(_build_max_conjugate, _make_simplex),
    cp.log_sum_exp: _Rule(_build_log_sum_exp_conjugate, _make_simplex),
    cp.sum_largest: _Rule(_build_sum_largest_conjugate, _make_simplex),
}


@dataclass(frozen=True, eq=False)
class ConeIndicator(VectorFunction):
    """The indicator of a constraint's cone, as a function of its concatenated arguments.

    `constraint` is stored as a copy on placeholder variables, like the atom of `AxisAtomFunction`.
    """

    constraint: cp.Constraint

    def __post_init__(self) -> None:
        object.__setattr__(self, "constraint", _copy_onto_placeholders(self.constraint))

    @cached_property
    def domain(self) -> ConeSet:
        return make_cone_set(self.constraint)

    @cached_property
    def conjugate_domain(self) -> ConvexSet:
        return self.domain.polar

    def _split_arguments(self, x: Expression) -> list[Expression]:
        """x, a cvxpy vector, in the shapes of the constraint's arguments."""
        args = self.constraint.args
        ends = np.cumsum([arg.size for arg in args])
        segments = [x[end - arg.size : end] for arg, end in zip(args, ends, strict=True)]
        segments = [x] if len(args) == 1 else segments
        return [
            cp.reshape(piece, arg.shape, "F") for piece, arg in zip(segments, args, strict=True)
        ]

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        builder.require(self.constraint.copy(self._split_arguments(x)))
        return cp.Constant(0.0)

    def build_conjugate_epigraph(
        self, p: Expression, q: None, builder: EpigraphBuilder
    ) -> Expression:
        args = self._split_arguments(-p)
        builder.require(_cvxpy.build_dual_cone(self.constraint, args))
        if isinstance(self.constraint, cp.PSD) and args[0].shape[-1] > 1:
            # cvxpy constrains only the symmetric part, so the multiplier has no other.
            builder.require(cp.upper_tri(args[0]) == cp.upper_tri(cp.swapaxes(args[0], -1, -2)))
        return cp.Constant(0.0)
