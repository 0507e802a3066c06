"""The user's expressions as text, with short names for unnamed variables and Parameters."""

import itertools
import re

from cvxkernel import _cvxpy
from cvxkernel.kernels.atoms import KernelProduct
from cvxkernel.parsing.statement import Statement

_GENERATED_NAME = re.compile(r"\b(var|param)\d+\b")


class SourceNames:
    """c stands for a kernel's coefficients, x for other variables and theta for Parameters."""

    def __init__(self, statement: Statement) -> None:
        nodes = list(_cvxpy.iterate_nodes(statement.objective, *statement.constraints))
        leaves = (x for x in nodes if isinstance(x, _cvxpy.Leaf))
        self._given = {name for leaf in leaves if (name := _cvxpy.get_given_name(leaf))}
        products = (x for x in nodes if isinstance(x, KernelProduct))
        self._coefficients = {x.args[0].name() for x in products if not x.args[0].args}
        self._names: dict[str, str] = {}

    def rename_leaves(self, text: str) -> str:
        """The text with each name that cvxpy generated, such as var1621, replaced."""
        return _GENERATED_NAME.sub(self._choose_name, text)

    def _choose_name(self, match: re.Match[str]) -> str:
        if (name := match[0]) in self._given:
            return name
        if name not in self._names:
            stem = "theta" if match[1] == "param" else "c" if name in self._coefficients else "x"
            used = {*self._given, *self._names.values()}
            candidates = (f"{stem}{number}" for number in itertools.count(1))
            self._names[name] = next(x for x in candidates if x not in used)
        return self._names[name]
