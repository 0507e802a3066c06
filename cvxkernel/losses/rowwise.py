"""`RowwiseLoss`: a loss that couples the entries of each row of a matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, Matrix, convert_to_floats, flatten_column_major
from cvxkernel.errors import (
    InputError,
    InputTypeError,
    ModelError,
    NotConvexError,
    translate_recursion_error,
)
from cvxkernel.functions.affine_map import linearize_combination, materialize_block
from cvxkernel.functions.atoms import AtomDefinition, PartialMinimizationAtom, restore_exact_powers
from cvxkernel.functions.elementwise import find_non_dcp_subexpression
from cvxkernel.functions.epigraph import EpigraphBuilder
from cvxkernel.functions.expression_utils import expand_addends, format_expression, is_affine
from cvxkernel.functions.rowwise import RowwiseFunction
from cvxkernel.functions.rowwise_parsing import try_parse_rowwise
from cvxkernel.losses import arguments
from cvxkernel.losses.atom import SOLVER_TOLERANCE, LossAtom, LossCall
from cvxkernel.losses.definition import Loss, convert_to_expression
from cvxkernel.losses.reading import LossBody
from cvxkernel.symbolic.formula import RowwiseConjugateFormula


@dataclass(frozen=True, eq=False)
class RowwiseBody(LossBody):
    """A row-wise loss's expression in one matrix variable."""

    def require_convex(self) -> None:
        if not self.expression.is_convex():
            raise NotConvexError(
                f"The loss {self.name} is not convex by the DCP rules: see "
                f"{format_expression(find_non_dcp_subexpression(self.expression))}."
            )
        if len(self.expression.variables()) != 1:
            raise ModelError(f"The loss {self.name} must have Z as its only variable.")

    def read_function(self) -> RowwiseFunction:
        self.check_params()
        self.require_convex()
        (Z,), (parts, constant) = self.expression.variables(), expand_addends(self.expression)
        forms = [try_parse_rowwise(node, weight) for weight, node in parts if not is_affine(node)]
        if len(forms) != 1 or (form := forms[0]) is None or form.function.shape != Z.shape:
            self._reject()
        argument = linearize_combination(form.base, np.zeros(Z.size))
        matrix = sp.csr_array(materialize_block(argument.blocks[Z.id][1], Z.size))
        factor = float(matrix[0, 0])
        if factor == 0 or (matrix - factor * sp.eye_array(Z.size)).count_nonzero():
            self._reject()
        line = linearize_combination([x for x in parts if is_affine(x[1])], np.zeros(Z.shape[0]))
        tilt = np.zeros(Z.size)
        if line.blocks:
            rows, entries, values = sp.find(line.blocks[Z.id][1])
            if np.any(rows != entries % Z.shape[0]):
                raise ModelError(f"In the loss {self.name}, a value depends on another row of Z.")
            tilt[entries] = values
        offsets = np.append(line.offset + constant, np.zeros(Z.size - Z.shape[0]))
        return form.function.compose_affine(1.0, factor, argument.offset).add_line(tilt, offsets)

    def _reject(self) -> NoReturn:
        raise ModelError(
            f"This operation needs the loss {self.name} in the form g(h(a Z + B)) + linear terms, "
            "where a is a number, h is log_sum_exp, max, sum_largest or a norm with axis=1, and g "
            "is a scalar function. The loss can still be used in a cp.Problem."
        )


class RowwiseLossAtom(LossAtom):
    """v(Z, Y), row by row. Its body is finite or has cvxpy's own domain, so cvxpy evaluates it."""

    def compute_value(self) -> Array | None:
        return self.args[0].value

    @property
    def grad(self) -> dict[cp.Variable, Matrix]:
        return self.args[0].grad


class RowwiseLoss(Loss):
    """A convex function v(Z[i], Y[i]) of each row. Make one with `@ck.loss(rowwise=True)`.

    Z and Y are matrices of one shape. Calling it, or its `conjugate`, gives one value per row.
    """

    rowwise = True

    @translate_recursion_error()
    def __call__(self, z: cp.Expression | ArrayLike, y: ArrayLike, **params: Any) -> cp.Expression:
        z = convert_to_expression(z, "Z")
        y, params = self._convert_arguments(z.shape, y, params)
        body = self.build_body(y, params)
        body.require_convex()
        call = LossCall(
            self.name, z, y, params, body.read_function, body.check_params, self._build_expression
        )
        return RowwiseLossAtom(self._build_expression(z, y, params), call)

    def conjugate(self, p: cp.Expression | ArrayLike, y: ArrayLike, **params: Any) -> cp.Expression:
        """v*(P[i]) for each row, as a convex expression. Its `.value` is inf outside the domain.

        Examples:
            >>> from cvxkernel import crammer_singer
            >>> crammer_singer.conjugate([[-0.5, 0.5], [0.5, -0.5]], [[1, 0], [1, 0]]).value
            array([-0.5,  inf])
        """
        p = convert_to_expression(p, "P")
        body = self.build_body(*self._convert_arguments(p.shape, y, params))
        if p.is_constant() and not p.parameters() + body.expression.parameters():
            return cp.Constant(_evaluate_conjugate(body, 0.0, flatten_column_major(p.value)))
        evaluate = partial(_evaluate_conjugate, body, SOLVER_TOLERANCE)
        definition = AtomDefinition(f"{self.name}*", partial(_build_conjugate, body), evaluate)
        return PartialMinimizationAtom(definition, p, body.expression.parameters())

    @translate_recursion_error()
    def derive_conjugate(self, *, timeout: float = 20.0, **params: Any) -> RowwiseConjugateFormula:
        """v*(p) as a verified formula in the entries p_j and y_j of a row, and the parameters.

        A parameter that is passed here keeps its value. Where no rule applies, the formula is the
        defining supremum. The rules solve no equation, so `timeout` has no effect.

        Examples:
            >>> from cvxkernel import crammer_singer
            >>> crammer_singer.derive_conjugate()
            crammer_singer*(p) = sum_j(y_j*(p_j + y_j)) - 1  if p_j + y_j >= 0, sum_j(p_j + y_j) = 1
                                 inf                         otherwise
        """
        from cvxkernel.symbolic.row_derivation import derive_row_formula  # loads SymPy

        source = self._build_source(timeout, params)
        return derive_row_formula(replace(source, build_expression=self._build_convex_expression))

    def _build_convex_expression(self, y: Array, params: dict[str, Any]) -> cp.Expression:
        body = self.build_body(y, self._merge_params(params))
        body.check_params()
        body.require_convex()
        return body.expression

    def prox(self, t: ArrayLike, y: ArrayLike, step: ArrayLike = 1.0, **params: Any) -> Array:
        """The Z that minimises v(Z, Y) + |Z - T|^2 / (2 step), with one step or one per row."""
        t, step = convert_to_floats(t, "T"), convert_to_floats(step, "step")
        function = self.build_function(t.shape, y, **params)
        if step.shape not in [(), (len(t),)]:
            raise InputError(f"step must be one number or {len(t)}, but its shape is {step.shape}.")
        arguments.require_range("step", step, arguments.POSITIVE)
        return _compute_prox(function, flatten_column_major(t), step).reshape(t.shape, order="F")

    def subdifferential(self, z: ArrayLike, y: ArrayLike, **params: Any) -> tuple[Array, Array]:
        """The least and the largest value that each entry takes in the subdifferential."""
        z = convert_to_floats(z, "Z")
        function = self.build_function(z.shape, y, **params)
        lower, upper = function.compute_partial_derivatives(flatten_column_major(z))
        return lower.reshape(z.shape, order="F") + 0.0, upper.reshape(z.shape, order="F") + 0.0

    def smooth(self, mu: arguments.LossParameter) -> Loss:
        """The Moreau envelope of each row. A model with it goes to a conic solver."""
        smoothed = super().smooth(mu)
        smoothed.definition = partial(_make_envelope, self, smoothed.parameter_names[-1])
        return smoothed

    def build_function(
        self, shape: tuple[int, ...], y: ArrayLike, **params: Any
    ) -> RowwiseFunction:
        return self.build_body(*self._convert_arguments(shape, y, params)).read_function()

    def build_body(self, y: Array, params: dict[str, Any]) -> RowwiseBody:
        expression = self._build_expression(cp.Variable(y.shape, name="Z"), y, params)
        ranged_params = {name: (params[name], allowed) for name, allowed in self.ranges.items()}
        return RowwiseBody(self.name, expression, ranged_params)

    def _convert_arguments(
        self, shape: tuple[int, ...], y: ArrayLike, params: dict[str, Any]
    ) -> tuple[Array, dict[str, Any]]:
        y = arguments.convert_to_targets(y, self.targets, self.name)
        if len(shape) != 2 or y.shape != shape:
            raise InputError(
                f"{self.name} is row-wise, so Z and Y must be matrices of one shape, but Z has the "
                f"shape {shape} and Y has {y.shape}."
            )
        params = self._merge_params(params)
        for name, value in params.items():
            if not isinstance(value, cp.Expression) and np.ndim(value):
                params[name] = convert_to_floats(value, name)
            else:
                params[name] = arguments.convert_to_parameter(name, value, np.shape(value))
        self._require_ranges(params)
        return y, params

    def _build_expression(
        self, z: cp.Expression, y: Array, params: dict[str, Any]
    ) -> cp.Expression:
        body = self.definition(z, y, **params)
        if not isinstance(body, cp.Expression):
            raise InputTypeError(f"{self.name} must return a cvxpy expression, not {body!r}.")
        if body.shape != z.shape[:1]:
            raise ModelError(
                f"The row-wise loss {self.name} must return one value per row, the shape "
                f"{z.shape[:1]}, but it returns {body.shape}. Reduce with axis=1."
            )
        return restore_exact_powers(body)


def _compute_prox(function: RowwiseFunction, t: Array, step: Array) -> Array:
    steps = np.tile(np.broadcast_to(step, function.shape[0]), function.shape[1])
    return function.compute_prox(t, 0.0, 1 / steps).x


def _evaluate_conjugate(body: RowwiseBody, tolerance: float, p: Array) -> Array:
    """v*(p), where p may be outside the domain by the relative `tolerance`."""
    function = body.read_function()
    nearest = function.project_onto_conjugate_domain(p)
    is_near = np.abs(nearest - p) <= tolerance * np.abs(nearest - function.tilt).max()
    return function.sum_by_group(function.evaluate_conjugate(np.where(is_near, nearest, p)))


def _build_conjugate(body: RowwiseBody, p: cp.Expression) -> _cvxpy.CanonicalForm:
    builder = EpigraphBuilder()
    if any(parameter.value is None for parameter in body.expression.parameters()):
        return cp.norm(p, 2, axis=1), []  # it is rebuilt once the Parameters have values
    function, vector = body.read_function(), cp.vec(p, order="F")
    group_costs, entry_costs = function.build_conjugate_costs(vector, builder)
    rows = [cp.sum(cp.reshape(cost, p.shape, "F"), axis=1) for cost in entry_costs]
    return sum(rows, group_costs + np.zeros(p.shape[0])), builder.constraints


def _make_envelope(
    base: RowwiseLoss, name: str, z: cp.Expression, y: Array, **params: Any
) -> cp.Expression:
    mu = cp.Expression.cast_to_const(params.pop(name))
    body = base.build_body(y, params)
    definition = AtomDefinition(
        "envelope", partial(_build_envelope, body, mu), partial(_evaluate_envelope, body, mu)
    )
    return PartialMinimizationAtom(definition, z, body.expression.parameters() + mu.parameters())


def _build_envelope(body: RowwiseBody, mu: cp.Expression, z: cp.Expression) -> _cvxpy.CanonicalForm:
    (Z,), X = body.expression.variables(), cp.Variable(z.shape)
    cost = _cvxpy.substitute_nodes(body.expression, lambda node: X if node is Z else None)
    weight = 1.0 if mu.value is None else 0.5 / mu.value
    return cost + cp.multiply(weight, cp.sum(cp.square(z - X), axis=1)), []


def _evaluate_envelope(body: RowwiseBody, mu: cp.Expression, z: Array) -> Array:
    function = body.read_function()
    x = _compute_prox(function, z, mu.value)
    return function.sum_by_group(function.evaluate(x)) + function.sum_by_group((z - x) ** 2) / (
        2 * mu.value
    )
