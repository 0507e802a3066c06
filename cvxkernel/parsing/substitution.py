"""Eliminating variables that an equality defines: D x + g = 0 with a diagonal D."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

from cvxkernel._arrays import Array, Matrix, flatten_column_major, make_consecutive_slices
from cvxkernel.functions.affine_map import AffineMap, add_maps, linearize, materialize_block
from cvxkernel.functions.expression_utils import is_affine
from cvxkernel.parsing.statement import Constraint


class Definition(NamedTuple):
    """`constraint`, whose left side is `equation`, says that `variable` equals `value`."""

    variable: cp.Variable
    value: AffineMap
    constraint: Constraint
    equation: AffineMap


@dataclass(frozen=True, eq=False)
class Substitution:
    """The definitions, each of which may use the variables of later ones.

    `arguments` and `cost` are the blocks' arguments and the linear cost before the substitution.
    """

    definitions: Sequence[Definition] = ()
    arguments: Sequence[AffineMap] = ()
    cost: AffineMap = field(default_factory=lambda: AffineMap({}, np.zeros(1)))

    def recover_variables(self, values: dict[cp.Variable, Array]) -> dict[cp.Variable, Array]:
        """The flat `values`, with those of the defined variables added."""
        values = dict(values)
        for variable, value, _, _ in reversed(self.definitions):
            total = value.offset
            for leaf, block in value.blocks.values():
                (source,) = leaf.variables()
                entries = values.get(source, np.zeros(source.size))
                if leaf is not source:
                    entries = leaf.numeric([entries.reshape(source.shape, order="F")])
                total = total + materialize_block(block, leaf.size) @ flatten_column_major(entries)
            values[variable] = total
        return values

    def recover_constraint_duals(self, slopes: Sequence[Array]) -> dict[Constraint, Array]:
        """The multipliers that make the Lagrangian stationary in the defined variables.

        `slopes` holds the multiplier of each of `arguments`.
        """
        if not self.definitions:
            return {}
        variables = [definition.variable for definition in self.definitions]
        gradient = sum(
            extract_columns(argument, variables).T @ p
            for argument, p in zip(
                [self.cost, *self.arguments], [np.ones(1), *slopes], strict=False
            )
        )
        matrix = sp.vstack([extract_columns(d.equation, variables) for d in self.definitions])
        multipliers = spsolve(sp.csc_array(matrix.T), -gradient)
        spans = make_consecutive_slices(x.size for x in variables)
        return {d.constraint: multipliers[s] for d, s in zip(self.definitions, spans, strict=True)}


def extract_columns(affine_map: AffineMap, variables: Sequence[cp.Variable]) -> sp.csr_array:
    """The coefficients of the concatenated variables."""
    parts = [
        sp.csr_array(
            materialize_block(affine_map.blocks[x.id][1], x.size)
            if x.id in affine_map.blocks
            else (affine_map.size, x.size)
        )
        for x in variables
    ]
    return sp.hstack(parts, format="csr")


def find_definitions(
    constraints: list[Constraint], excluded: list[cp.Variable]
) -> list[Definition]:
    """One definition for each equality that determines a whole vector that is not `excluded`."""
    definitions: list[Definition] = []
    for constraint in constraints:
        expression = constraint.expression
        if constraint.kind != "==" or expression.size == 1 or not is_affine(expression):
            continue
        equation = linearize(expression)
        leaves = (leaf for leaf, _ in equation.blocks.values() if not isinstance(leaf, cp.Variable))
        if not all(any(leaf.args[0] is x for x in excluded) for leaf in leaves):
            continue  # K @ x stays one leaf, so the definition of x would not be substituted in it
        reduced = substitute_definitions(equation, definitions)
        for key, (leaf, block) in reduced.blocks.items():
            if not isinstance(leaf, cp.Variable) or any(leaf is x for x in excluded):
                continue
            if (diagonal := _get_invertible_diagonal(block)) is not None:
                others = {k: pair for k, pair in reduced.blocks.items() if k != key}
                value = AffineMap(others, reduced.offset).scale_rows(-1 / diagonal)
                definitions.append(Definition(leaf, value, constraint, equation))
                break
    return definitions


def substitute_definitions(affine_map: AffineMap, definitions: Sequence[Definition]) -> AffineMap:
    """The map with each defined variable replaced by its value."""
    for variable, value, _, _ in definitions:
        if variable.id in affine_map.blocks:
            others = dict(affine_map.blocks)
            block = others.pop(variable.id)[1]
            part = value.left_multiply(materialize_block(block, variable.size))
            affine_map = add_maps([AffineMap(others, affine_map.offset), part], 0 * part.offset)
    return affine_map


def _get_invertible_diagonal(block: Matrix) -> Array | None:
    if np.isscalar(block):
        return np.atleast_1d(block) if block else None
    if block.shape[0] != block.shape[1]:
        return None
    matrix = sp.csr_array(block)
    diagonal = matrix.diagonal()
    return diagonal if diagonal.all() and matrix.count_nonzero() == diagonal.size else None
