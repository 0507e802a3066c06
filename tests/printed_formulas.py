"""Two readers of a printed dual: its formulas as a cvxpy problem, and its text as numbers."""

import math
import re

import cvxpy as cp
import numpy as np
import sympy
from models import factorize_psd
from scipy.special import huber

from cvxkernel._arrays import to_dense
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import Role
from cvxkernel.formatting.structured.printer import collect_addends


def get_value(symbol):
    return symbol.origin.matrix if symbol.role is Role.KERNEL else to_dense(symbol.value)


def build_operator_matrix(apply, input_shape):
    units = np.eye(math.prod(input_shape)).reshape(-1, *input_shape)
    return np.array([np.ravel(apply(unit)) for unit in units]).T


def solve_formulas(system):
    """The least cost, and the value of each multiplier."""
    variables = {x: cp.Variable(x.dims, symmetric=x.is_symmetric) for x in system.multipliers}

    def broadcast(x, shape):
        return convert(x) + np.zeros(tuple(map(int, shape)))

    def convert_root(quadratic):
        matrix, x, shape = quadratic.args
        return cp.vec(factorize_psd(convert(matrix).value).T @ broadcast(x, shape), order="C")

    def convert(x):
        result = convert_node(x)
        return cp.Constant(result.value) if result.is_constant() else result

    def convert_node(x):
        args = x.args
        if x.is_number:
            return cp.Constant(float(x))
        if isinstance(x, algebra.NamedArray):
            return variables[x] if x in variables else cp.Constant(get_value(x))
        if x.is_Add:  # (u - 1) t^2 is DCP, and u t^2 - t^2 is not
            return sum(map(convert, collect_addends(x) if algebra.has_unknowns(x) else args))
        if x.is_Mul:
            divisors = [k for k in args if k.is_Pow and k.exp == -1 and algebra.has_unknowns(k)]
            if divisors:
                (square,) = (k for k in args if isinstance(k, algebra.Quadratic))
                ratio = cp.quad_over_lin(convert_root(square), convert(divisors[0].base))
                return convert(x / square / divisors[0]) * ratio
            data, unknown = sympy.sift(args, lambda k: not algebra.has_unknowns(k), binary=True)
            first, *rest = (data, unknown) if data and unknown else (args[:1], args[1:])
            return cp.multiply(convert(sympy.Mul(*first)), convert(sympy.Mul(*rest[0])))
        if x.is_Pow and isinstance(x.base, algebra.Quadratic):
            return cp.norm(convert_root(x.base))
        if x.is_Pow:
            base = convert(x.base)
            return (
                cp.Constant(base.value ** float(convert(x.exp).value))
                if base.is_constant()
                else base ** float(convert(x.exp).value)
            )
        if isinstance(x, algebra.Quadratic):
            return cp.sum_squares(convert_root(x))
        if isinstance(x, algebra.Product):
            return broadcast(args[0], args[2]) @ broadcast(args[1], args[3])
        if isinstance(x, algebra.Transpose):
            return broadcast(*args).T
        if isinstance(x, algebra.Symmetric):
            return (broadcast(*args) + broadcast(*args).T) / 2
        if isinstance(x, algebra.Spectral):
            atoms = {algebra.LogDet: cp.log_det, algebra.SigmaMax: cp.sigma_max}
            return (atoms | {algebra.NuclearNorm: cp.normNuc})[type(x)](broadcast(*args))
        if isinstance(x, algebra.Apply):
            operator, apply = args[0], args[0].origin.apply
            if not isinstance(x, algebra.Adjoint):
                return apply(broadcast(args[1], operator.input_dims))
            matrix = build_operator_matrix(
                lambda k: apply(cp.Constant(k)).value, operator.input_dims
            )
            operand = cp.vec(broadcast(args[1], operator.dims), order="C")
            return cp.reshape(matrix.T @ operand, x.dims, order="C")
        if isinstance(x, algebra.Reduction):
            operand, axis = broadcast(*args[:2]), None if x.axis < 0 else x.axis
            if isinstance(x, algebra.Total):
                return cp.sum(operand, axis=axis)
            operand = cp.vec(operand, order="C") if axis is None else operand
            return cp.norm(operand, float(args[3]), axis=axis)
        if isinstance(x, algebra.RelativeEntropy):
            return cp.rel_entr(*(broadcast(arg, x.dims) for arg in args))
        return {
            sympy.Abs: cp.abs,
            sympy.log: cp.log,
            sympy.exp: cp.exp,
            algebra.Maximum: cp.maximum,
            algebra.Column: lambda vector: vector[:, None],
        }[type(x)](*map(convert, args))

    cost = sum(cp.sum(broadcast(*entries)) for entries in system.costs)
    constraints = [convert(g) >= 0 for g, _ in system.inequalities]
    constraints += [convert(left) == convert(right) for left, right, _ in system.equations]
    for matrix in (broadcast(*entries) for entries in system.semidefinite):
        constraints += [matrix == cp.Variable(matrix.shape, PSD=True)]
    problem = cp.Problem(cp.Minimize(cost), constraints)
    problem.solve(cp.CLARABEL, canon_backend="SCIPY", tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    return problem.value, {x: variable.value for x, variable in variables.items()}


AXES = "ijkl:"  # an indexed value has one axis for each letter


class Operator:
    def __init__(self, definition, symbol):
        matrix = build_operator_matrix(
            lambda x: eval(definition, FUNCTIONS | {"x": x}),
            symbol.input_dims,
        )
        self.T = lambda p: (np.ravel(p + np.zeros(symbol.dims)) @ matrix).reshape(symbol.input_dims)


def multiply_factors(left, right):
    if callable(left):
        return left(right)
    is_matrix_product = 0 < np.ndim(left) <= 2 and 0 < np.ndim(right) <= 2
    return left @ right if is_matrix_product else left * right


FUNCTIONS = {
    "exp": np.exp,
    "sqrt": np.sqrt,
    "trace": np.trace,
    "tr": np.trace,
    "sym": lambda x: (x + x.T) / 2,
    "logdet": lambda x: np.linalg.slogdet(x)[1],
    "lambda_max": lambda x: np.linalg.eigvalsh(x)[-1],
    "sigma_max": lambda x: np.linalg.norm(x, 2),
    "vec": np.ravel,
    "diff": lambda x: np.diff(x, axis=0),
    "max": lambda *args: np.max(np.broadcast_arrays(*args), axis=0),
    "huber": lambda x, M: 2 * huber(M, x),
    "sum_largest": lambda x, k: np.sort(x)[-int(k) :].sum(),
}


class TextEvaluator:
    """A recursive-descent evaluator of the printed notation, as a reader would take it."""

    def __init__(self, text, values):
        self.text, self.values = text, values

    def accept(self, pattern):
        match = re.match(pattern, self.text)
        self.text = self.text[match.end() :] if match else self.text
        return match

    def read_sum(self):
        total = -self.read_product() if self.accept("-") else self.read_product()
        while sign := self.accept(" ([+-]) "):
            total = total + (1 if sign[1] == "+" else -1) * self.read_product()
        return total

    def read_product(self):
        value = self.read_factor()
        while self.text and not re.match(r"[),|]| [-+<>=]", self.text):
            if self.accept("/"):
                value = value / self.read_factor()
            elif self.accept(r" \* "):
                value = value * self.read_factor()
            else:
                self.accept(" ")
                value = multiply_factors(value, self.read_factor())
        return value

    def read_factor(self):
        if reduction := self.accept(r"(sum|max)_([ijkl]+) "):
            axes = tuple(map(AXES.index, reduction[2]))
            result = getattr(np, reduction[1])(self.read_product(), axis=axes, keepdims=True)
            return result.item() if result.size == 1 else result
        if self.accept("log(?!det) ?"):
            return np.log(np.maximum(self.read_factor(), 1e-300))
        value = self.read_atom()
        while suffix := self.accept(r"'|_\+|_([ijkl:]+)|\^|\[.*?\]"):
            if suffix[1]:
                value = np.squeeze(value).transpose(np.argsort([AXES.index(k) for k in suffix[1]]))
                value = value[tuple(slice(None) if k in suffix[1] else None for k in AXES)]
            elif suffix[0][0] == "^":
                exponent = self.read_atom()
                value = (value if exponent % 1 == 0 else np.maximum(value, 0)) ** exponent
            elif suffix[0] == "_+":
                value = np.maximum(value, 0)
            else:
                value = value.T if suffix[0] == "'" else eval(f"x{suffix[0]}", {"x": value})
        return value

    def read_atom(self):
        if number := self.accept(r"\d[\d.]*(e[-+]\d+)?"):
            return float(number[0])
        if call := self.accept(rf"({'|'.join(FUNCTIONS)})?\("):
            args = [self.read_sum()]
            while self.accept(", "):
                args.append(self.read_sum())
            assert self.accept(r"\)")
            return FUNCTIONS[call[1]](*args) if call[1] else args[0]
        if self.accept(r"\|\|"):
            x, order = self.read_sum(), self.accept(r"\|\|_(inf|\*|K?[\d.]*)")[1]
            if order == "*":
                return np.linalg.norm(x, "nuc")
            if order in self.values:
                return np.sqrt(np.sum(x * (self.values[order] @ x)))
            return np.linalg.norm(x, float(order), axis=-1, keepdims=x.ndim > 1)
        if self.accept(r"\|"):
            x = self.read_sum()
            assert self.accept(r"\|")
            return np.abs(x)
        return self.values[self.accept("|".join(sorted(self.values, key=len, reverse=True)))[0]]

    def measure_violation(self):
        """Of a chain of equations and inequalities."""
        left, violations = self.read_sum(), []
        while relation := self.accept(" (=|<=|>=|>>) "):
            right = self.read_sum()
            excess = {"=": np.abs(left - right), "<=": left - right, ">=": right - left}
            if relation[1] == ">>":
                asymmetry = np.abs(left - right - np.transpose(left - right)).max()
                excess[">>"] = max(asymmetry, -np.linalg.eigvalsh(left - right)[0])
            violations.append(np.max(excess[relation[1]]))
            left = right
        assert not self.text
        return max(violations)


def split_sections(text):
    sections, title = {}, None
    for line in text.splitlines():
        heading = re.match(r"(m..imize|subject to|where|\(\w+\))? +", line)
        title = heading[1] or title
        sections.setdefault(title, []).append(line[heading.end() :])
    return sections


def check_printed_dual(dual, solution):
    """The printed dual has the primal's optimum, and the printed conditions hold at the optimum."""
    formatter = dual._get_formatter()
    sheet, sense = formatter._make_sheet(is_latex=False), formatter.model.statement.sense
    cost, known = solve_formulas(formatter.system)
    assert np.isclose(-sense * cost, solution.value, rtol=1e-6, atol=1e-7)
    sections = split_sections(sheet.notation.join_sections(sheet.list_dual_sections(sense > 0)))
    conditions = split_sections(str(dual.optimality_conditions))
    legend, values = sections.pop("where", []) + conditions.pop("where", []), {}
    for symbol, name in sorted(sheet.printer.names.items(), key=lambda pair: pair[0].dummy_index):
        definition = next(
            (k.split(" = ")[1] for k in legend if re.match(f"{name} (. )?= ", k)), None
        )
        if symbol.role is Role.OPERATOR:
            values[name] = Operator(re.sub(r"\b[vt]\b", "x", definition), symbol)
        elif symbol.role is Role.FUNCTION:
            values[name] = TextEvaluator(definition, values).read_sum()
        elif symbol.role is Role.VARIABLE:
            values[name] = solution.values[symbol.origin]
        elif symbol in known:
            values[name] = known[symbol]
        else:
            values[name] = float(sympy.S(definition)) if symbol.dims == () else get_value(symbol)
    objective = " ".join(sections.pop("maximize" if sense > 0 else "minimize"))
    assert np.isclose(TextEvaluator(objective, values).read_sum(), solution.value, 1e-6, 1e-6)
    for lines in (*sections.values(), *conditions.values()):
        for line in lines:
            assert TextEvaluator(line, values).measure_violation() < 1e-3, line
