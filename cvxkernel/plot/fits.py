"""The plot of a fitted function of one or two features."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from cvxkernel._arrays import Array, convert_to_array
from cvxkernel.errors import InputError
from cvxkernel.plot.axes import escape_mathtext, resolve_axes
from cvxkernel.plot.fitted_model import FittedModel, adapt_estimator, adapt_solution
from cvxkernel.solvers.solution import Solution


def fit(
    model: Any, X: Any = None, y: Any = None, ax: Axes | None = None, *, output: int = 0
) -> Axes:
    """A fit in one or two dimensions, with its margin or tube and its support vectors.

    `model` is a `Solution` or a fitted estimator. A `Solution` supplies its own X and y.
    In one dimension each output is a curve; in two, a regression shows the given `output`.
    """
    adapt_model = adapt_solution if isinstance(model, Solution) else adapt_estimator
    target_name = str(getattr(y, "name", None) or "y")
    targets = None if y is None else np.atleast_1d(convert_to_array(y, "y"))
    if targets is not None and targets.size == 0:
        raise InputError("y has no rows.")
    fitted = adapt_model(model, X, targets, target_name)
    output_count = len(fitted.output_names)
    if fitted.y is not None and fitted.y.shape not in [
        (len(fitted.X), k) for k in (1, output_count)
    ]:
        raise InputError(
            f"y must have one row for each row of X, and one column or {output_count}, "
            f"but X is {fitted.X.shape} and y {fitted.y.shape}."
        )
    if not isinstance(output, int | np.integer) or not 0 <= output < output_count:
        raise InputError(f"output must be an integer from 0 to {output_count - 1}, not {output!r}.")
    ax = resolve_axes(ax)
    if fitted.X.shape[1] == 1:
        _draw_curves(ax, fitted)
    else:
        _draw_contours(ax, fitted, output)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def _draw_curves(ax: Axes, fitted: FittedModel) -> None:
    x = fitted.X[:, 0]
    extent = x if fitted.support is None else np.r_[x, fitted.support[0][:, 0]]
    grid = np.linspace(extent.min(), extent.max(), num=400)
    curves, heights = fitted.predict(grid[:, None]).T, fitted.y
    is_multiclass = len(fitted.classes) > 0 and len(curves) > 1
    if is_multiclass:
        ax.plot(grid, curves.argmax(axis=0), color="k", drawstyle="steps-mid", label="fit")
        ax.set_yticks(range(len(fitted.classes)), [escape_mathtext(str(k)) for k in fitted.classes])
    for index, values in enumerate(() if is_multiclass else curves):
        color = "k" if fitted.classes else f"C{index}"
        ax.plot(grid, values, color=color, label=escape_mathtext(fitted.output_names[index]))
        if not fitted.classes and fitted.eps is not None and np.ndim(fitted.eps) == 0:
            label = None if index else "tube"
            bounds = values - fitted.eps, values + fitted.eps
            ax.fill_between(grid, *bounds, color=color, linewidth=0, alpha=0.2, label=label)
    if heights is not None and fitted.classes:
        heights = heights if is_multiclass else np.where(heights == len(fitted.classes) - 1, 1, -1)
        _draw_classes(ax, fitted, heights[:, 0])
        if not is_multiclass:
            ax.axhspan(-1, 1, color="0.5", linewidth=0, alpha=0.15, label="margin")
    elif heights is not None:
        for index, column in enumerate(heights.T):
            ax.scatter(x, column, s=10, color=f"C{index}" if heights.shape[1] > 1 else "0.3")
    if (
        fitted.support is not None
        and len(fitted.support[1])
        and (is_multiclass or len(curves) == 1)
    ):
        points, rows = fitted.support
        values = fitted.predict(points)[:, 0]
        if heights is not None:
            values = np.where(rows >= 0, heights[rows, 0], values)
        _draw_support(ax, points[:, 0], values)
    ax.set(
        xlabel=escape_mathtext(fitted.feature_names[0]), ylabel=escape_mathtext(fitted.target_name)
    )


def _draw_contours(ax: Axes, fitted: FittedModel, output: int) -> None:
    X, padding = fitted.X, 0.08 * np.ptp(fitted.X, axis=0)
    mesh = np.meshgrid(*np.linspace(X.min(axis=0) - padding, X.max(axis=0) + padding, num=150).T)
    values = fitted.predict(np.column_stack([part.ravel() for part in mesh]))
    values = values.reshape(*mesh[0].shape, -1)
    if fitted.classes and (class_count := values.shape[2]) > 1:
        colors = ListedColormap([f"C{k}" for k in range(class_count)])
        regions = values.argmax(axis=2)
        ax.pcolormesh(*mesh, regions, cmap=colors, vmin=-0.5, vmax=class_count - 0.5, alpha=0.2)
    elif fitted.classes:
        styles = ["--", "-", "--"]
        ax.contour(*mesh, values[..., 0], [-1, 0, 1], colors="k", linestyles=styles, linewidths=1)
    else:
        contours = ax.contourf(*mesh, values[..., output], levels=12, alpha=0.6)
        label = fitted.output_names[output] if values.shape[2] > 1 else fitted.target_name
        ax.figure.colorbar(contours, ax=ax, label=escape_mathtext(label))
        if fitted.y is None:
            ax.scatter(X[:, 0], X[:, 1], s=12, color="0.3")
        else:
            targets = fitted.y[:, min(output, fitted.y.shape[1] - 1)]
            ax.scatter(
                X[:, 0],
                X[:, 1],
                c=targets,
                s=12,
                edgecolors="k",
                linewidths=0.3,
                colorizer=contours.colorizer,
            )
    if fitted.classes:
        _draw_classes(ax, fitted, X[:, 1])
    if fitted.support is not None:
        _draw_support(ax, *fitted.support[0].T)
    x_label, y_label = map(escape_mathtext, fitted.feature_names)
    ax.set(xlabel=x_label, ylabel=y_label)


def _draw_classes(ax: Axes, fitted: FittedModel, heights: Array) -> None:
    for index, name in enumerate(fitted.classes):
        rows = np.ravel(fitted.y == index)
        label = escape_mathtext(f"class {name}") if len(fitted.classes) > 1 else None
        ax.scatter(fitted.X[rows, 0], heights[rows], s=12, color=f"C{index}", label=label)


def _draw_support(ax: Axes, x: Array, y: Array) -> None:
    style: dict[str, Any] = {"facecolors": "none", "edgecolors": "k", "linewidths": 0.6}
    ax.scatter(x, y, s=60, label="support vectors", **style)
