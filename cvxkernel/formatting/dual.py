"""The numerical dual program as mathematics, in plain text and in LaTeX."""

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import to_dense
from cvxkernel.duality.programs import Coefficient, DualProgram
from cvxkernel.formatting.notation import MAX_LINE_COUNT, Notation, Section
from cvxkernel.formatting.sources import SourceNames
from cvxkernel.functions.atoms import ExactPower
from cvxkernel.kernels.atoms import FactorProduct, KernelQuad
from cvxkernel.parsing.parser import Model
from cvxkernel.parsing.statement import ParsedTerm, get_source_name

Addends = list[tuple[float, str]]  # addends, each a number times a product of symbols


class ExpressionFormatter:
    """Formats cvxpy expressions. With `indexed`, a vector is formatted as its entry i."""

    def __init__(self, notation: Notation) -> None:
        self.notation = notation

    def format_node(self, node: cp.Expression, indexed: bool) -> str:
        return self.join_addends(self.list_addends(node, indexed))

    def join_addends(self, addends: Addends) -> str:
        parts = []
        for factor, symbols in [addend for addend in addends if addend[0]] or [(0.0, "")]:
            coefficient = (
                "" if abs(factor) == 1 and symbols else self.notation.format_number(abs(factor))
            )
            parts += ["-" if factor < 0 else "+", f"{coefficient} {symbols}".strip()]
        return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])

    def combine_addends(self, addends: Addends) -> tuple[float, str]:
        """The sum as one addend, in brackets if it has several."""
        return (
            addends[0]
            if len(addends) == 1
            else (1.0, self.notation.parenthesize(self.join_addends(addends)))
        )

    def format_operand(self, node: cp.Expression, indexed: bool) -> str:
        """The node, in brackets unless it is one symbol."""
        addends = self.list_addends(node, indexed)
        is_single_symbol = len(addends) == 1 and addends[0][0] == 1 and " " not in addends[0][1]
        return (
            self.join_addends(addends)
            if is_single_symbol
            else self.notation.parenthesize(self.join_addends(addends))
        )

    def list_addends(self, node: cp.Expression, indexed: bool) -> Addends:
        indexed = indexed and node.size > 1
        if isinstance(node, Coefficient):
            return [(1.0, self.notation("1/(2 lam)"))]
        if isinstance(node, cp.Constant):
            if node.ndim == 2 and not indexed and min(node.shape) > 1:
                return [(1.0, self.notation.register_matrix(node.value))]
            return self.notation.decompose_vector(to_dense(node.value), indexed)
        if isinstance(node, _cvxpy.Add):
            return [addend for arg in node.args for addend in self.list_addends(arg, indexed)]
        if isinstance(node, _cvxpy.Negate):
            return [
                (-factor, symbols) for factor, symbols in self.list_addends(node.args[0], indexed)
            ]
        if isinstance(node, _cvxpy.Promote) or (isinstance(node, cp.reshape) and node.ndim <= 1):
            return self.list_addends(node.args[0], indexed)
        if isinstance(node, cp.multiply):
            (a, left), (b, right) = (
                self.combine_addends(self.list_addends(arg, indexed)) for arg in node.args
            )
            separator = (
                f" {self.notation('*')} " if not indexed and left and node.args[0].size > 1 else " "
            )
            return [(a * b, f"{left}{separator}{right}".strip())]
        if isinstance(node, _cvxpy.Divide):
            return [
                (k / float(np.mean(node.args[1].value)), s)
                for k, s in self.list_addends(node.args[0], indexed)
            ]
        if isinstance(node, _cvxpy.Sum) and node.size == 1:
            inner = self.list_addends(node.args[0], True)
            factor, symbols = self.combine_addends(inner)
            return (
                inner
                if node.args[0].size == 1
                else [(factor, f"{self.notation('sum_i')} {symbols}")]
            )
        if isinstance(node, cp.entr):
            x = self.format_operand(node.args[0], indexed)
            return [(-1.0, f"{x} {self.notation('log')} {x}")]
        entrywise = isinstance(node, _cvxpy.Elementwise | ExactPower | cp.Variable)
        text = self._format_atom(node, indexed and entrywise)
        return [
            (
                1.0,
                self.notation.attach_script(self.notation.parenthesize(text), "_", "i")
                if indexed and not entrywise
                else text,
            )
        ]

    def _format_atom(self, node: cp.Expression, indexed: bool) -> str:
        notation, args = self.notation, node.args
        if isinstance(node, cp.Variable):
            return notation.format_name(node.name(), indexed)
        is_factored = isinstance(node, cp.quad_over_lin) and isinstance(args[0], FactorProduct)
        if isinstance(node, KernelQuad) or is_factored:
            P = self.format_operand(args[0].args[0] if is_factored else args[0], False)
            return P + notation("'") + "K" + P
        if isinstance(node, cp.abs):
            return f"|{self.format_node(args[0], indexed)}|"
        if isinstance(node, ExactPower | _cvxpy.Power):
            exponent = node.exponent if isinstance(node, ExactPower) else node.p.value
            return notation.attach_script(
                self.format_operand(args[0], indexed), "^", notation.format_number(exponent)
            )
        if (
            isinstance(node, cp.maximum)
            and len(args) == 2
            and args[1].is_constant()
            and not np.any(args[1].value)
        ):
            return notation.attach_script(
                notation.parenthesize(self.format_node(args[0], indexed)), "_", "+"
            )
        if isinstance(node, cp.rel_entr):
            x, y = (self.format_operand(arg, indexed) for arg in args)
            return f"{x} {notation.format_call('log', f'{x} / {y}')}"
        if isinstance(node, _cvxpy.Huber):
            return notation.format_call(
                "huber", self.format_node(args[0], indexed), self.format_node(node.M, False)
            )
        if type(node) is _cvxpy.MatMul:
            return (
                f"{notation.register_matrix(args[0].value)} {self.format_operand(args[1], False)}"
            )
        if isinstance(node, _cvxpy.Index | _cvxpy.FancyIndex):
            index = notation.escape_text(_format_index(node))
            return f"{self.format_operand(args[0], False)}[{index}]"
        if isinstance(node, _cvxpy.Pnorm | cp.norm1 | cp.norm_inf) and node.size == 1:
            order = (
                notation.format_number(float(node.p))
                if isinstance(node, _cvxpy.Pnorm)
                else "1"
                if isinstance(node, cp.norm1)
                else notation("inf")
            )
            return notation.attach_script(
                f"{notation('||')}{self.format_node(args[0], False)}{notation('||')}", "_", order
            )
        if isinstance(node, cp.reshape):
            return notation.format_call("mat", self.format_node(args[0], False))
        name = "norm" if isinstance(node, _cvxpy.Pnorm) else type(node).__name__.lower()
        extra = [notation.format_number(float(node.p))] if isinstance(node, _cvxpy.Pnorm) else []
        extra += (
            [notation.escape_text(f"axis={node.axis}")]
            if getattr(node, "axis", None) is not None
            else []
        )
        return notation.format_call(name, *(self.format_node(arg, indexed) for arg in args), *extra)

    def format_constraints(self, constraints: list[cp.Constraint]) -> list[str]:
        """One line each; a lower and an upper bound on one expression share theirs."""
        lines: list[str] = []
        for previous, constraint in zip([None, *constraints], constraints, strict=False):
            is_entrywise = isinstance(constraint, _cvxpy.Equality | _cvxpy.Inequality)
            indexed = is_entrywise and not any(
                type(node) is _cvxpy.MatMul or node.ndim > 1
                for node in _cvxpy.iterate_nodes(*constraint.args)
            )
            sides = [self.format_node(arg, indexed) for arg in constraint.args]
            if isinstance(constraint, _cvxpy.Equality):
                lines.append(" = ".join(sides))
            elif isinstance(constraint, cp.PSD):
                lines.append(f"{sides[0]} {self.notation('>>')} 0")
            elif not isinstance(constraint, _cvxpy.Inequality):
                cone = self.notation.escape_text(f" in {type(constraint).__name__}")
                lines.append(self.notation.parenthesize(", ".join(sides)) + cone)
            elif isinstance(previous, _cvxpy.Inequality) and previous.args[1] is constraint.args[0]:
                lines[-1] += f" {self.notation('<=')} {sides[1]}"
            else:
                lines.append(f" {self.notation('<=')} ".join(sides))
        return lines


def _format_index(node: cp.Expression) -> str:
    key = node.key[0] if isinstance(node.key, tuple) else node.key
    return f"{key.start}:{key.stop}" if isinstance(key, slice) else f"{node.size} rows"


def list_implied_bounds(
    cost: cp.Expression, constraints: list[cp.Constraint]
) -> list[cp.Constraint]:
    """The signs of auxiliary variables, and the domains that the cost's atoms imply."""
    nonnegative = [
        x
        for x in _cvxpy.iterate_nodes(cost, *constraints)
        if isinstance(x, cp.Variable) and x.is_nonneg()
    ]
    for node in _cvxpy.iterate_nodes(cost):
        if isinstance(node, cp.entr | cp.log | cp.rel_entr | ExactPower):
            nonnegative += [arg for arg in node.args if not (arg.is_nonneg() or arg.is_constant())]
    return [x >= 0 for x in nonnegative[:MAX_LINE_COUNT]]


def _describe_term(term: ParsedTerm) -> str:
    """With the user's term, if this one is only a part of its cone form."""
    owner = term.objective_term and get_source_name(term.objective_term.source)
    return term.name if owner in (None, term.name) else f"the cone form of {owner}"


class DualFormatter:
    """The objective, the constraints and a legend."""

    def __init__(self, model: Model, program: DualProgram) -> None:
        self.model, self.program = model, program

    def list_dual_sections(self, notation: Notation) -> list[Section]:
        formatter, program = ExpressionFormatter(notation), self.program
        maximize = self.model.statement.sense > 0
        addends = formatter.list_addends(-program.cost if maximize else program.cost, False)
        ellipsis = " + ..." if len(addends) > MAX_LINE_COUNT else ""
        objective = formatter.join_addends(addends[:MAX_LINE_COUNT]) + ellipsis
        shown = program.constraints[: 2 * MAX_LINE_COUNT]
        constraints = formatter.format_constraints(
            [*shown, *list_implied_bounds(program.cost, shown)]
        )
        standard = self.model.standard
        legend = (
            [f"{notation.format_name('lam')} = {notation.format_number(standard.form.lam)}"]
            if standard
            else []
        )
        if standard and standard.is_linear:
            legend.append("K = XX" + notation("'"))
        names = SourceNames(self.model.statement)
        if standard is None or standard.form.A is not None:
            pairs = zip(
                program.multipliers[:MAX_LINE_COUNT], self.model.recovery.terms, strict=False
            )
            legend += [
                notation.format_name(p.name())
                + notation.escape_text(f" belongs to {names.rename_leaves(_describe_term(term))}")
                for p, term in pairs
            ]
        definitions = self._define_matrices(names)
        legend += [
            notation.format_legend_entry(name, definitions.get(id(value), "matrix of a conjugate"))
            for name, value in notation.legend.items()
        ]
        if standard is None and self.model.general.kernels:
            legend.append(notation.escape_text("F is a factor of the kernel, K = FF'"))
        return [
            ("maximize" if maximize else "minimize", [objective]),
            ("subject to", constraints),
            ("where", legend),
        ]

    def _define_matrices(self, names: SourceNames) -> dict[int, str]:
        """The derivative that each matrix in a product with a multiplier is, by its value's id."""
        program, definitions = self.program, {}
        variables = {id(balance): x for x, balance in program.balances.items()}
        multiplier_ids = {id(p) for p in program.multipliers}
        for constraint in program.constraints[: 2 * MAX_LINE_COUNT]:
            x = variables.get(id(constraint))
            if isinstance(x, cp.Expression):
                factor = "F'" if x in self.model.general.kernels else ""
                subject = factor + names.rename_leaves(get_source_name(x))
            elif self.model.standard is not None:
                subject = "Kc" if x is None else "the unpenalised variables"
            else:
                continue
            for node in _cvxpy.iterate_nodes(constraint):
                if type(node) is _cvxpy.MatMul and id(p := node.args[1]) in multiplier_ids:
                    text = f"transposed Jacobian of {p.name()}'s argument in {subject}"
                    definitions[id(node.args[0].value)] = text
        return definitions

    def list_condition_sections(self, notation: Notation) -> list[Section]:
        """The conditions in terms of each term's function, whatever that is."""
        _, (_, constraints), (_, legend) = self.list_dual_sections(notation)
        equality = f"f(z) + {notation.attach_script('f', '^', '*')}(p) = p{notation("'")}z"
        scope = notation.escape_text(" for each term or constraint f(z) and its multiplier p")
        sections = [("(i)", [equality + scope]), ("(ii)", constraints)]
        if self.model.standard is not None:
            sections.append(("(iii)", [f"K({notation.format_name('lam')} c + P) = 0"]))
        return [*sections, ("where", legend)]
