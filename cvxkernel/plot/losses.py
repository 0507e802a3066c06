"""The plot of a loss and its conjugate."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.axes_grid1 import make_axes_locatable
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array, require, require_type
from cvxkernel.losses.arguments import convert_to_targets
from cvxkernel.losses.definition import Loss
from cvxkernel.plot.axes import escape_mathtext, resolve_axes

_GRID_SIZE = 601
_MAX_SLOPE = 4  # the conjugate's axis is not extended to show larger slopes of the loss


def loss(loss: Loss, y: ArrayLike | None = None, ax: Axes | None = None, **params: Any) -> Axes:
    """A loss at one target, and beside it its conjugate. Dotted lines bound their domains.

    Another call with the same `ax` overlays another loss on both.
    """
    require_type("loss", loss, Loss, "a Loss")
    require(not loss.rowwise, loss, "loss must be elementwise, and not row-wise")
    if y is None:
        y = [[-1.0, 1.0]] if loss.targets == "bounds" else 1.0
    target = convert_to_targets(y, loss.targets, loss.name).reshape(1, -1)
    function, ax = loss.build_function((1,), target, **params), resolve_axes(ax, (8, 3.4))
    z = make_grid(np.array([np.ravel(x)[0] for x in function.breakpoints]), min_padding=2.0)
    slopes = function.compute_subdifferential(z).right
    slopes = np.clip(slopes[np.isfinite(slopes)], -_MAX_SLOPE, _MAX_SLOPE)
    domain_bounds = np.array([np.ravel(bound)[0] for bound in function.conjugate_domain[:2]])
    p = make_grid(np.concatenate([domain_bounds, slopes[:1], slopes[-1:]]), min_padding=0.5)
    conjugate_ax = _get_conjugate_axes(ax)
    label = f"{loss.with_params(**params)!r}, y = {np.squeeze(y)}"
    color = _draw_curve(ax, z, function.evaluate(z), escape_mathtext(label))
    _draw_curve(conjugate_ax, p, function.evaluate_conjugate(p), escape_mathtext(label), color)
    ax.set(xlabel="$z$", ylabel="$v(z)$", title="loss")
    conjugate_ax.set(xlabel="$p$", ylabel="$v^*(p)$", title="conjugate")
    ax.legend(fontsize="small")
    return ax


def _get_conjugate_axes(ax: Axes) -> Axes:
    """The axes beside `ax`, which the first call creates."""
    label = f"conjugate of axes {id(ax)}"
    for existing in ax.figure.axes:
        if existing.get_label() == label:
            return existing
    return make_axes_locatable(ax).append_axes("right", size="100%", pad=1.0, label=label)


def make_grid(points: Array, min_padding: float) -> Array:
    """A grid that contains each finite point and extends beyond them on both sides."""
    points = points[np.isfinite(points)] if np.isfinite(points).any() else np.zeros(1)
    padding = max(np.ptp(points) / 2, min_padding)
    return np.union1d(
        np.linspace(points.min() - padding, points.max() + padding, _GRID_SIZE), points
    )


def _draw_curve(ax: Axes, x: Array, values: Array, label: str, color: Any = None) -> Any:
    """Draw the finite part, with a dot and a dotted line at each end of the domain."""
    is_finite = np.isfinite(values)
    (line,) = ax.plot(x, np.where(is_finite, values, np.nan), color=color, label=label)
    is_interior = np.r_[True, is_finite[:-1]] & np.r_[is_finite[1:], True]
    for index in np.flatnonzero(is_finite & ~is_interior):
        ax.scatter(x[index], values[index], s=16, color=line.get_color(), zorder=3)
        ax.axvline(x[index], color=line.get_color(), linestyle=":", linewidth=0.8)
    ax.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)
    return line.get_color()
