"""Creating axes and labelling them with users' text."""

import matplotlib.pyplot as plt

from cvxkernel._arrays import require_type


def resolve_axes(ax: plt.Axes | None, figure_size: tuple[float, float] = (6, 4)) -> plt.Axes:
    """`ax`, or the axes of a new figure if it is None."""
    require_type("ax", ax, plt.Axes | None, "a matplotlib Axes")
    return ax or plt.subplots(figsize=figure_size, layout="tight")[1]


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which matplotlib would parse a formula."""
    return text.replace("$", r"\$")
