"""Generates the table in docs/losses.md. Run this file to update the page."""

import re
from functools import cache
from pathlib import Path

import cvxpy as cp

from cvxkernel.losses.builtin import LOSSES
from cvxkernel.losses.multiclass import crammer_singer, multinomial

ALL_LOSSES = LOSSES | {loss.name: loss for loss in (multinomial, crammer_singer)}
PAGE = Path(__file__).parents[1] / "docs" / "losses.md"
TABLE = re.compile(r"(?<=loss_table.py`\. -->\n).*?(?=<!-- End)", re.S)
EXAMPLE_PARAMS = {"svr_loss": {"beta": cp.exp}, "generalized_insensitive": {"kappa": cp.huber}}
REPLACEMENTS = {"*": " ", "|": r"\|", "<=": "≤", ">=": "≥", "<": "&lt;", "_+": r"\_+", "_j": r"\_j"}


@cache
def derive_builtin_formula(name):
    return ALL_LOSSES[name].derive_conjugate(timeout=120, **EXAMPLE_PARAMS.get(name, {}))


def escape_cell(text):
    for old, new in REPLACEMENTS.items():
        text = text.replace(old, new)
    return text


def format_row(name):
    loss = ALL_LOSSES[name]
    params = ", ".join(k if v is None else f"{k}={v:g}" for k, v in loss.get_params().items())
    lines = str(derive_builtin_formula(name)).removeprefix(f"{name}*(p) = ").splitlines()
    scope = [line for line in lines if line.startswith(("for ", "with "))]
    values = [" ".join(line.split()) for line in lines if line not in scope]
    cells = [
        f"`{name}({params})`" if params else f"`{name}`",
        escape_cell(loss.__doc__.splitlines()[0]),
        "<br>".join(escape_cell(value) for value in values if value != "inf otherwise"),
        escape_cell(" ".join(scope)),
    ]
    return f"| {' | '.join(cells)} |\n"


def format_table():
    header = "\n| loss | v(z) | v\\*(p) | conditions |\n|---|---|---|---|\n"
    return header + "".join(map(format_row, ALL_LOSSES)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: format_table(), PAGE.read_text("utf-8")), "utf-8")
