"""The shortest form of an expression on an interval.

The rewritings use the signs that factors have at the interval's test points, which SymPy cannot
infer. A rewritten form is kept only if it equals the original at those points.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import sympy as sp

from cvxkernel.symbolic.equations import is_defined, substitute_with_zero_log_zero
from cvxkernel.symbolic.nodes import MP, Number
from cvxkernel.symbolic.region import NoClosedFormError, Region

_TOLERANCE = MP.mpf("1e-25")  # half of the working precision
_MAX_REWRITTEN_LENGTH = 150  # in symbols; factoring a longer expression takes many seconds
_FACTORING_PENALTY = 3  # in symbols; p + p^2 / 4 is preferred to p (p + 4) / 4


def is_close(first: Number, second: Number) -> bool:
    return bool(abs(first - second) <= _TOLERANCE * (1 + abs(second)))


def count_nodes(expression: sp.Expr) -> int:
    """The printed length: symbols, numbers and functions. A minus sign is free."""
    if expression.is_Rational:
        return (abs(expression.p) != 1) + (expression.q != 1)
    if expression.is_Add:
        return sum(max(count_nodes(arg), 1) for arg in expression.args)
    if expression.is_Mul:  # a second pair of parentheses counts, so that 1 - p^2 is not factored
        sum_count = sum(arg.is_Add for arg in expression.args)
        return sum(map(count_nodes, expression.args)) + max(sum_count - 1, 0)
    return sum(map(count_nodes, expression.args)) + (not expression.is_Pow)


def shorten_constant(expression: sp.Expr) -> sp.Expr:
    """The shorter of the expanded and the factored form."""
    if expression.is_Atom:
        return expression
    return min(sp.expand(expression), expression, sp.factor(expression), key=count_nodes)


class Simplifier:
    """Simplifies expressions in `x` between `lower` and `upper`."""

    def __init__(self, x: sp.Symbol, lower: sp.Expr, upper: sp.Expr, region: Region) -> None:
        self.x, self.region = x, region
        self.ends = [end for end in (lower, upper) if end not in (sp.oo, -sp.oo)]
        self.points = region.list_interior_points(lower, upper)

    def evaluate(self, expression: sp.Expr) -> list[Number]:
        return [self.region.evaluate(expression, {self.x: point}) for point in self.points]

    def has_pole(self, expression: sp.Expr) -> bool:
        """Whether a denominator vanishes in the interval."""
        denominators = (node.base for node in expression.atoms(sp.Pow) if node.exp.is_negative)
        return not all(self._find_sign(base) for base in denominators if base.has(self.x))

    def simplify(self, *forms: sp.Expr) -> sp.Expr:
        """The shortest rewriting of the first form. The others may be equal to it."""
        expected = self.evaluate(forms[0])
        candidates = dict.fromkeys(result for form in forms for result in self._rewrite(form))
        for candidate in sorted(candidates, key=self._compute_cost):
            is_equal = all(map(is_close, self.evaluate(candidate), expected))
            if is_equal and not self.has_pole(candidate):
                return candidate
        raise NoClosedFormError

    def _compute_cost(self, expression: sp.Expr) -> tuple[int, int]:
        """A form that can be evaluated at the ends of the interval is better than a shorter one."""
        values = (substitute_with_zero_log_zero(expression, self.x, end) for end in self.ends)
        factors = sp.Mul.make_args(expression)
        hides_linear_term = self.x in factors and any(f.is_Add and f.has(self.x) for f in factors)
        length = count_nodes(expression) + _FACTORING_PENALTY * hides_linear_term
        return sum(not is_defined(value) for value in values), length

    def _rewrite(self, expression: sp.Expr) -> Iterator[sp.Expr]:
        expression = expression.replace(sp.Abs, lambda x: self._find_sign(x) * x or abs(x))
        if count_nodes(expression) > _MAX_REWRITTEN_LENGTH:
            yield expression
            return
        shortened = self._shorten_arguments(expression)
        split = self._split_arguments(expression)
        yield from map(self._collect_terms, dict.fromkeys([split, shortened]))
        yield from (shortened, expression)
        if expression.is_polynomial(self.x):
            yield sp.collect(sp.expand(expression), self.x, self.shorten_rational)
        if expression.has(sp.LambertW):
            yield self._collect_terms(sp.expand_power_exp(expression).replace(sp.exp, _rewrite_exp))
        if sum(map(_has_radical_denominator, split.atoms(sp.Pow))) == 1:
            yield self._collect_terms(split.replace(_has_radical_denominator, sp.radsimp))

    def _find_sign(self, expression: sp.Expr) -> int:
        """The sign on the interval, or 0 if it is not constant."""
        if not expression.has(self.x):
            return self.region.decide_sign(expression)
        values = self.evaluate(expression)
        return 1 if all(v > 0 for v in values) else -1 if all(v < 0 for v in values) else 0

    def _list_factors(self, expression: sp.Expr) -> list[tuple[sp.Expr, sp.Expr]]:
        """The bases and exponents of the irreducible factors."""
        factors = sp.Mul.make_args(sp.factor(expression))
        return [(f, sp.S.One) if f.is_Number else f.as_base_exp() for f in factors]

    def _split_arguments(self, node: sp.Expr) -> sp.Expr:
        """Logarithms and fractional powers of products, distributed over the positive factors."""
        if node.is_Atom:
            return node
        node = node.func(*map(self._split_arguments, node.args))
        is_log = isinstance(node, sp.log)
        if not (is_log or (node.is_Pow and not node.exp.is_Integer)):
            return node
        factors, remainder = [], sp.S.One
        for base, exponent in self._list_factors(node.args[0]):
            if sign := self._find_sign(base):
                factors.append((sign * base, exponent))
                remainder *= sign**exponent
            else:
                remainder *= base**exponent
        factors.append((remainder, sp.S.One))
        if is_log:
            return sp.Add(*(exponent * sp.expand_log(sp.log(base)) for base, exponent in factors))
        return sp.Mul(*(base ** (exponent * node.exp) for base, exponent in factors))

    def _shorten_arguments(self, node: sp.Expr) -> sp.Expr:
        if node.is_Atom:
            return node
        args = list(map(self._shorten_arguments, node.args))
        if node.is_Function or (node.is_Pow and not node.exp.is_Integer):
            args = list(map(self.shorten_rational, args))
        return node.func(*args)

    def shorten_rational(self, expression: sp.Expr, cofactor: sp.Expr = sp.S.One) -> sp.Expr:
        """The shortest form of expression * cofactor; the cofactor is not rewritten."""
        if expression.is_Atom:
            return expression * cofactor
        factors = []
        for base, exponent in self._list_factors(expression):
            if base.is_Add and exponent.is_odd and max(self.evaluate(base)) < 0:
                factors += [sp.S.NegativeOne**exponent, (-base) ** exponent]
            else:
                factors.append(base**exponent)
        expanded = sp.expand(sp.Mul(*factors), power_base=False, power_exp=False, log=False)
        by_power = sp.collect(expanded, self.x, shorten_constant)
        forms = (form * cofactor for form in (expanded, by_power, expression))
        return min(sp.Mul(*factors, cofactor), *forms, key=count_nodes)

    def _collect_terms(self, expression: sp.Expr) -> sp.Expr:
        """A sum of distinct irrational factors, each with a rational coefficient."""
        coefficients: dict[sp.Expr, sp.Expr] = defaultdict(lambda: sp.S.Zero)
        for term in self._distribute(expression):
            coefficient = irrational = sp.S.One
            for factor in sp.Mul.make_args(term):
                base, exponent = factor.as_base_exp()
                if factor.is_rational_function(self.x) and not _is_irrational_constant(factor):
                    coefficient *= factor
                elif exponent.is_Rational and not exponent.is_Integer:
                    coefficient *= base ** sp.floor(exponent)
                    irrational *= base ** (exponent - sp.floor(exponent))
                else:
                    irrational *= factor
            coefficients[irrational] += coefficient
        terms = [self.shorten_rational(value, key) for key, value in coefficients.items()]
        return sp.Add(*map(self._merge_powers, self._merge_logs(terms)))

    def _distribute(self, expression: sp.Expr) -> list[sp.Expr]:
        """The addends after products are multiplied out; rational factors are not expanded."""
        if expression.is_Add:
            return [term for arg in expression.args for term in self._distribute(arg)]
        if expression.is_Mul and not expression.is_rational_function():
            terms = [sp.S.One]
            for arg in expression.args:
                addends = [arg] if arg.is_rational_function() else self._distribute(arg)
                terms = [term * addend for term in terms for addend in addends]
            return terms
        is_power_of_sum = expression.is_Pow and expression.exp.is_Integer and expression.exp > 1
        if is_power_of_sum and expression.base.is_Add and not expression.is_rational_function():
            return list(sp.Add.make_args(sp.expand_multinomial(expression, deep=False)))
        return [expression]

    def _merge_logs(self, terms: Iterable[sp.Expr]) -> list[sp.Expr]:
        """c log a + c log b as c log(a b)."""
        products: dict[sp.Expr, sp.Expr] = {}
        others = []
        # The first logarithm of a product is its numerator, so those of x come first.
        for term in sorted(terms, key=lambda t: not any(x.has(self.x) for x in t.atoms(sp.log))):
            coefficient, log = term.as_independent(sp.log, as_Add=False)
            if not isinstance(log, sp.log):
                others.append(term)
            elif -coefficient in products:
                products[-coefficient] /= log.args[0]
            else:
                products[coefficient] = products.get(coefficient, 1) * log.args[0]
        return others + [
            self.shorten_rational(coefficient, sp.log(self.shorten_rational(product)))
            for coefficient, product in products.items()
        ]

    def _merge_powers(self, term: sp.Expr) -> sp.Expr:
        """a^k b^k as (a b)^k, for a fractional k."""
        bases: dict[sp.Expr, sp.Expr] = {}
        others = []
        for factor in sp.Mul.make_args(term):
            if not factor.is_Pow or factor.exp.is_Integer:
                others.append(factor)
            else:
                exponent = sp.factor(factor.exp)
                sign = 1 if self.region.evaluate(exponent, {self.x: self.points[0]}) > 0 else -1
                bases[sign * exponent] = bases.get(sign * exponent, 1) * factor.base**sign
        powers = (self.shorten_rational(base) ** exponent for exponent, base in bases.items())
        return min(sp.Mul(*others, *powers), term, key=count_nodes)


def _is_irrational_constant(factor: sp.Expr) -> bool:
    return factor.has(sp.log) or (factor.is_Pow and not factor.exp.is_Integer)


def _has_radical_denominator(node: sp.Expr) -> bool:
    is_reciprocal = node.is_Pow and node.exp.is_Integer and node.exp < 0 and node.base.is_Add
    return bool(is_reciprocal and any(abs(p.exp) == sp.S.Half for p in node.base.atoms(sp.Pow)))


def _rewrite_exp(argument: sp.Expr) -> sp.Expr:
    """exp(argument), using exp(W(x)) = x / W(x)."""
    factor, lambert = argument.as_independent(sp.LambertW, as_Add=False)
    if isinstance(lambert, sp.LambertW):
        return (lambert.args[0] / lambert) ** factor
    return sp.exp(argument)
