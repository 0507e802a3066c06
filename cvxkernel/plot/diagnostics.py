"""Plots of a cross-check, a solver's convergence and a regularisation path."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cvxkernel._arrays import compute_max_abs, convert_to_floats, require_type
from cvxkernel.checks.report import CrossCheck
from cvxkernel.errors import InputError, ModelError
from cvxkernel.plot.axes import escape_mathtext, resolve_axes
from cvxkernel.solvers.solution import Solution

_MIN_GAP = 1e-17  # a logarithmic axis cannot show a gap of 0
_MAX_LINE_COUNT = 200  # a path shows the multipliers that vary most
_LOG_SCALE_RATIO = 20  # parameter values that span a larger factor get a logarithmic axis


def multipliers(report: CrossCheck, ax: Axes | None = None) -> Axes:
    """Each row's multipliers minus those of the generated dual, on a symmetric logarithmic axis."""
    require_type("report", report, CrossCheck, "the result of ck.cross_check")
    reference, ax = report.find_reference_row("dual"), resolve_axes(ax, (7.5, 4))
    if reference is None:
        raise ModelError("No row of the cross-check has multipliers.")
    rows = [row for row in report.rows if row.P is not None and row is not reference]
    ax.axhline(0, color="0.7", linewidth=1, zorder=1)
    for index, row in enumerate(rows):
        ax.plot(
            np.ravel(row.P) - np.ravel(reference.P),
            label=escape_mathtext(f"{row.label}: {row.status}"),
            marker="ox+s^"[index % 5],
            markersize=5,
            fillstyle="none",
            linestyle="",
        )
    threshold = report.tol * (compute_max_abs(reference.P) or 1.0)
    ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(threshold)))
    ax.set(xlabel="row $i$", ylabel=f"$P_i$ minus that of {escape_mathtext(reference.label)}")
    if rows:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return ax


def gap(solution: Solution, ax: Axes | None = None) -> Axes:
    """The native solver's relative gap over time. The last point is the certified one."""
    require_type("solution", solution, Solution, "a Solution")
    if len(solution.history) == 0 or solution.certificate is None:
        raise ModelError("The solution has no history; the native solver records one.")
    ax, (seconds, gaps) = resolve_axes(ax), solution.history.T
    ax.semilogy(seconds, np.maximum(gaps, _MIN_GAP), marker=".", label="gap")
    ax.axhline(solution.certificate.tol, color="0.5", linestyle="--", label="tol")
    ax.set(xlabel="seconds", ylabel="relative gap")
    ax.legend()
    return ax


def path(model: Any, values: Sequence[float] | None = None, ax: Axes | None = None) -> Axes:
    """The multipliers along `ck.path`'s solutions at `values`, or a `...CV` estimator's scores."""
    ax = resolve_axes(ax)
    if hasattr(model, "scores_"):
        order = np.argsort(model.Cs_)
        Cs, scores = model.Cs_[order], model.scores_[:, order]
        loss = getattr(model, "best_params_", {}).get("loss", model.loss)
        label = escape_mathtext(str(getattr(loss, "name", loss)))
        ax.semilogx(Cs, scores.mean(axis=0), marker=".", label=label)
        ax.fill_between(Cs, scores.min(axis=0), scores.max(axis=0), alpha=0.2)
        ax.plot(model.C_, model.best_score_, "k*")
        ax.set(xlabel="C", ylabel="score over the folds")
        ax.legend()
        return ax
    require_type("model", model, Sequence, "a list of solutions or a fitted ...CV estimator")
    name, recorded_values = _get_path_parameter(model)
    values = recorded_values if values is None else values
    steps = np.arange(len(model)) if values is None else convert_to_floats(values, "values")
    Ps: list[Any] = [getattr(solution, "P", None) for solution in model]
    shapes = {P.shape if isinstance(P, np.ndarray) else None for P in Ps}
    if len(shapes) != 1 or None in shapes or steps.shape != (len(model),):
        raise InputError("Pass the solutions of a kernel model, and one value for each.")
    P = np.reshape(Ps, (len(model), -1))
    ax.plot(steps, P[:, np.argsort(-np.ptp(P, axis=0))[:_MAX_LINE_COUNT]], linewidth=0.7, alpha=0.7)
    is_logarithmic = 0 < _LOG_SCALE_RATIO * steps.min() < compute_max_abs(steps)
    ax.set(
        xlabel="step" if values is None else escape_mathtext(name),
        ylabel="$P_i$",
        xscale="log" if is_logarithmic else "linear",
    )
    return ax


def _get_path_parameter(solutions: Sequence[Solution]) -> tuple[str, list[float] | None]:
    """The name of the Parameter that `ck.path` varied, and its values if it is a scalar."""
    records: list[Any] = [getattr(solution, "path_parameter", None) for solution in solutions]
    if not records or None in records:
        return "parameter", None
    name, values = records[0][0], [value for _, value in records]
    is_default_name = re.fullmatch(r"param\d+", name)
    return "parameter" if is_default_name else name, None if np.ndim(values[0]) else values
