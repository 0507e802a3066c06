"""`Loss`: a cvxpy expression, with its derived conjugate, prox and subdifferential."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Array,
    collapse_constant_array,
    convert_to_floats,
    flatten_column_major,
    require,
    require_choice,
    require_type,
)
from cvxkernel.errors import InputError, InputTypeError, ModelError, translate_recursion_error
from cvxkernel.functions.atoms import restore_exact_powers
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses import arguments
from cvxkernel.losses.arguments import POSITIVE, Range
from cvxkernel.losses.atom import LossAtom, LossCall, evaluate_with_tolerance, wrap_as_atom
from cvxkernel.losses.dcp_forms import explain_missing_atoms
from cvxkernel.losses.reading import LossBody
from cvxkernel.symbolic.formula import ConjugateFormula
from cvxkernel.symbolic.source import LossSource, Operation

_ROUNDING_TOLERANCE = 1e-13  # a constant p this close to the conjugate's domain counts as inside it
_MAX_TIMEOUT = 1e6  # seconds; within the range of every platform's timers


class Loss:
    """A convex function v(z, y) of each fitted value z. Make one with `@ck.loss`.

    Calling it gives an elementwise cvxpy expression. Its methods take parameters as keywords too.

    Attributes:
        name: The name under which it prints.
        targets: What y holds: "real", "labels" (-1 and +1), "counts", "bounds" or "one_hot".
        rowwise: Whether it takes matrices, and gives one value per row.
        params: The parameters' values, where they have one.
        closed_form: The conjugate that `register_conjugate` was given, if any.
    """

    rowwise = False

    def __init__(
        self,
        definition: Callable[..., Any],
        targets: str = "real",
        ranges: dict[str, Range] | None = None,
    ) -> None:
        require_choice("targets", targets, arguments.TARGETS)
        require_type("A loss's definition", definition, Callable, "a function f(z, y)")
        try:
            signature = inspect.signature(definition)
            signature.bind_partial(None, None)
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"A loss's definition must take (z, y): {error}.") from error
        extra_parameters = list(signature.parameters.values())[2:]
        require_type("ranges", ranges, dict | None, "a dict")
        for name, allowed in (ranges or {}).items():
            if not isinstance(allowed, Range) or name not in signature.parameters:
                raise InputTypeError(
                    f"loss got {name}={allowed!r}. A parameter's default belongs in the "
                    f"definition: def f(z, y, *, {name}=...)."
                )
        self.definition, self.targets, self.ranges = definition, targets, ranges or {}
        self.name = getattr(definition, "__name__", "loss").replace("<lambda>", "loss")
        self.parameter_names = [parameter.name for parameter in extra_parameters]
        self.params = {p.name: p.default for p in extra_parameters if p.default is not p.empty}
        self.closed_form: Callable[..., Any] | None = None
        self._is_builtin = False
        self.__doc__, self.__name__ = definition.__doc__, self.name
        self.__module__ = getattr(definition, "__module__", None) or "__main__"

    @translate_recursion_error()
    def __call__(self, z: cp.Expression | ArrayLike, y: ArrayLike, **params: Any) -> cp.Expression:
        z = convert_to_expression(z, "z")
        y, params = self._convert_arguments(z.shape, y, params)
        loss_body = self.build_body(y, params)
        if not self._is_builtin and all(
            p.value is not None for p in loss_body.expression.parameters()
        ):
            loss_body.read_function()  # raises unless the loss is convex and elementwise
        body = self._build_expression(z if z.ndim == 1 else cp.vec(z, order="F"), y, params)
        body = body if z.ndim == 1 else cp.reshape(body, z.shape, order="F")
        return LossAtom(
            body,
            LossCall(
                self.name,
                z,
                y,
                params,
                loss_body.read_function,
                loss_body.check_params,
                self._build_expression,
            ),
        )

    def conjugate(self, p: cp.Expression | ArrayLike, y: ArrayLike, **params: Any) -> cp.Expression:
        """v*(p) = sup over z of p z - v(z, y), as a convex expression in p.

        Its `.value` is inf outside the domain.

        Examples:
            >>> from cvxkernel import hinge
            >>> hinge.conjugate([-0.5, 0.5], [1, 1]).value
            array([-0.5,  inf])
        """
        p = convert_to_expression(
            p if isinstance(p, cp.Expression) else self._convert_to_points(p, "p", y), "p"
        )
        loss_body = self.build_body(*self._convert_arguments(p.shape, y, params))
        parameters = loss_body.expression.parameters()
        read_conjugate = loss_body.derive_function(Operation.CONJUGATE)
        if p.is_constant() and not p.parameters() + parameters:
            values = evaluate_with_tolerance(
                read_conjugate(), flatten_column_major(p.value), _ROUNDING_TOLERANCE
            )
            return cp.Constant(values.reshape(p.shape, order="F"))
        return wrap_as_atom(f"{self.name}*", p, parameters, read_conjugate)

    @translate_recursion_error()
    def derive_conjugate(self, *, timeout: float = 20.0, **params: Any) -> ConjugateFormula:
        """v*(p) as a formula in p, y and the parameters, verified against `conjugate`.

        A parameter that is passed here keeps its value, and the others become symbols. Where no
        closed form is found within `timeout` seconds, the formula is the defining supremum.

        Examples:
            >>> from cvxkernel import huber
            >>> huber.derive_conjugate()
            huber*(p) = p*y + p^2/2  if |p| <= delta
                        inf          otherwise
            for delta > 0
        """
        from cvxkernel.symbolic.derivation import derive_formula  # loads SymPy

        return derive_formula(self._build_source(timeout, params), float(timeout))

    def _build_source(self, timeout: float, params: dict[str, Any]) -> LossSource:
        """What `derive_conjugate` reads, once its arguments are validated."""
        require_type("timeout", timeout, Real, "a number of seconds")
        require(0 < timeout <= _MAX_TIMEOUT, timeout, f"timeout must be in (0, {_MAX_TIMEOUT:g}]")
        self.with_params(**params)  # raises for an unknown or invalid parameter
        return LossSource(
            self.name,
            self.targets,
            self.parameter_names,
            self.params,
            params,
            {name: (allowed.low, allowed.high) for name, allowed in self.ranges.items()},
            lambda y, params: self.build_body(y, params).expression,
            lambda y, params: self.build_body(
                *self._convert_arguments(y.shape if self.rowwise else (len(y),), y, params)
            ).read_function(),
        )

    def prox(self, t: ArrayLike, y: ArrayLike, step: ArrayLike = 1.0, **params: Any) -> Array:
        """The z that minimises v(z, y) + (z - t)^2 / (2 step).

        Examples:
            >>> from cvxkernel import absolute
            >>> absolute.prox([3.0, 0.5], [0.0, 0.0], step=1.0)
            array([2., 0.])
        """
        t = self._convert_to_points(t, "t", y)
        step = convert_to_floats(step, "step")
        if step.size not in (1, t.size):
            raise InputError(f"step must be one number or {t.size}, but its shape is {step.shape}.")
        step = arguments.align_rows(step.reshape(()) if step.size == 1 else step, t.shape)
        arguments.require_range("step", collapse_constant_array(step), POSITIVE)
        function = self.build_function(t.shape, y, **params)
        z = function.project_onto_domain(
            function.compute_prox(flatten_column_major(t), 0.0, 1 / collapse_constant_array(step)).x
        )
        return z.reshape(t.shape, order="F")

    def subdifferential(self, z: ArrayLike, y: ArrayLike, **params: Any) -> tuple[Array, Array]:
        """The lower and upper ends of the subdifferential; (inf, -inf) outside the domain.

        Examples:
            >>> from cvxkernel import hinge
            >>> hinge.subdifferential([1.0], [1])
            (array([-1.]), array([0.]))
        """
        z = self._convert_to_points(z, "z", y)
        derivatives = self.build_function(z.shape, y, **params).compute_subdifferential(
            flatten_column_major(z)
        )
        lower, upper = (
            end.reshape(z.shape, order="F") + 0.0 for end in (derivatives.left, derivatives.right)
        )
        return lower, upper

    def smooth(self, mu: arguments.LossParameter) -> Loss:
        """The Moreau envelope, min over x of v(x, y) + (z - x)^2 / (2 mu)."""
        smoothed = self.with_params()
        name = "mu" + "_" * sum(name.startswith("mu") for name in self.parameter_names)
        smoothed.definition = partial(_build_envelope, self, name)
        smoothed.name, smoothed.closed_form = f"smooth_{self.name}", None
        smoothed.parameter_names, smoothed.ranges = (
            [*self.parameter_names, name],
            self.ranges | {name: POSITIVE},
        )
        return smoothed.with_params(**{name: mu})

    def with_params(self, **params: Any) -> Loss:
        """The same loss with other default values for its parameters."""
        self._require_known_params(params)
        changed = copy.copy(self)
        changed.params = self.params | params
        data = {k: v for k, v in params.items() if not isinstance(v, cp.Expression)}
        changed._require_ranges(
            {name: convert_to_floats(data[name], name) for name in data.keys() & self.ranges}
        )
        return changed

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, named as scikit-learn's searches expect; None for one without a value."""
        return dict.fromkeys(self.parameter_names) | self.params

    def register_conjugate(self, claim: Callable[..., Any]) -> Callable[..., Any]:
        """Record a closed form `claim(p, y, **params)` for `ck.check_loss` to test.

        Duals and certificates still use the derived conjugate, so a wrong claim cannot affect them.
        """
        require_type("claim", claim, Callable, "a function of (p, y)")
        self.closed_form = claim
        return claim

    def build_function(self, shape: tuple[int, ...], y: ArrayLike, **params: Any) -> ScalarFunction:
        """v(., y) as NumPy code, for a flattened z of the given shape."""
        return self.build_body(*self._convert_arguments(shape, y, params)).read_function()

    def __repr__(self) -> str:
        params = ", ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in self.params.items())
        return f"{self.name}({params})" if params else self.name

    def __sklearn_clone__(self) -> Loss:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The function's name is bound to this Loss, so pickle must find it as `name.definition`.
        module_attribute = getattr(sys.modules.get(self.__module__), self.name, None)
        if isinstance(module_attribute, Loss) and module_attribute.definition is self.definition:
            self.definition.__qualname__ = f"{self.name}.definition"
        return self.__dict__

    def _convert_to_points(self, values: ArrayLike, name: str, y: ArrayLike) -> Array:
        values = convert_to_floats(values, name)
        if values.ndim > 0:
            return values
        return np.full(arguments.convert_to_targets(y, self.targets, self.name).shape[:1], values)

    def _require_known_params(self, params: dict[str, Any]) -> None:
        unknown = sorted(set(params) - set(self.parameter_names))
        if unknown:
            raise InputTypeError(
                f"{self.name} has no parameter {unknown[0]!r}; it has {self.parameter_names}."
            )

    def _merge_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """The given parameters, and the defaults of the others."""
        self._require_known_params(params)
        params = self.params | params
        missing = [name for name in self.parameter_names if name not in params]
        if missing:
            raise InputTypeError(f"{self.name} needs the parameter {missing[0]}=.")
        return params

    def _convert_arguments(
        self, shape: tuple[int, ...], y: ArrayLike, params: dict[str, Any]
    ) -> tuple[Array, dict[str, Any]]:
        params = self._merge_params(params)
        y = arguments.align_rows(arguments.convert_to_targets(y, self.targets, self.name), shape)
        if y.ndim > 1 and self._is_builtin and self.targets != "bounds":
            raise InputError(
                f"{self.name} takes one target for each entry of z, but z has the shape {shape} "
                f"and y has {y.shape}."
            )
        params = {
            name: arguments.convert_to_parameter(name, v, shape) for name, v in params.items()
        }
        for name in self.ranges:
            if not isinstance(params[name], cp.Expression):
                convert_to_floats(params[name], name)
                require_type(name, params[name], Real | np.ndarray, "a number or an array")
            if (given_shape := np.shape(params[name])) not in [(), (len(y),)]:
                raise InputError(
                    f"{name} must be one number or {len(y)}, but its shape is {given_shape}."
                )
        self._require_ranges(params)
        return y, params

    def _require_ranges(self, params: dict[str, Any]) -> None:
        for name in self.ranges.keys() & params.keys():
            arguments.require_range(name, params[name], self.ranges[name])

    def _build_expression(
        self, z: cp.Expression, y: Array, params: dict[str, Any]
    ) -> cp.Expression:
        with explain_missing_atoms(self.name):
            body = self.definition(z, y, **params)
        if not isinstance(body, cp.Expression):
            raise InputTypeError(f"{self.name} must return a cvxpy expression, not {body!r}.")
        if isinstance(body, _cvxpy.Indicator):
            body = cp.promote(body, z.shape)
        if body.shape != z.shape:
            raise ModelError(
                f"The loss {self.name} is not elementwise: "
                f"{format_expression(_find_reshaping_node(body, z))} has "
                f"another shape than z, {z.shape}. Write cp.multiply(y, z) for y * z, and no sum."
            )
        return restore_exact_powers(body)

    def build_body(self, y: Array, params: dict[str, Any]) -> LossBody:
        """The loss applied to a new variable."""
        expression = self._build_expression(cp.Variable(np.shape(y)[0], name="z"), y, params)
        ranged_params = {
            name: (params[name], allowed) for name, allowed in self.ranges.items() if name in params
        }
        return LossBody(self.name, expression, ranged_params)


def convert_to_expression(value: cp.Expression | ArrayLike, name: str) -> cp.Expression:
    if not isinstance(value, cp.Expression):
        value = convert_to_floats(value, name)
        require(value.size > 0, "empty", f"{name} must have at least one entry")
        return cp.Constant(value)
    if value.is_complex():
        raise InputTypeError(f"{name} must be real, but it is complex.")
    return value


def _find_reshaping_node(node: cp.Expression, z: cp.Expression) -> cp.Expression:
    """The smallest subexpression that depends on z and has a different shape."""
    changed = (arg for arg in node.args if arg.variables() and arg.shape != z.shape)
    return next((_find_reshaping_node(arg, z) for arg in changed), node)


def _build_envelope(
    base: Loss, name: str, z: cp.Expression, y: Array, **params: Any
) -> cp.Expression:
    mu = params.pop(name)
    loss_body = base.build_body(y, params)
    parameters = loss_body.expression.parameters()
    parameters = parameters + (mu.parameters() if isinstance(mu, cp.Expression) else [])
    envelope = loss_body.derive_function(Operation.MOREAU_ENVELOPE, mu)
    return wrap_as_atom("envelope", z, parameters, envelope)


def define_builtin_loss(
    targets: str = "real", **ranges: Range
) -> Callable[[Callable[..., cp.Expression]], Loss]:
    """`@loss` for a definition that is known to be convex, so that calls skip that check."""

    def create_loss(definition: Callable[..., cp.Expression]) -> Loss:
        builtin = Loss(definition, targets, ranges)
        builtin._is_builtin = True
        return builtin

    return create_loss
