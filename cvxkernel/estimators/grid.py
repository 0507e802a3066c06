"""The candidates of a search, and the table of their scores."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.model_selection import ParameterGrid

from cvxkernel._arrays import Array, convert_to_floats, require
from cvxkernel.errors import InputError
from cvxkernel.estimators.base import is_default
from cvxkernel.estimators.validation import translate_sklearn_errors

_MAX_C_COUNT = 10_000  # a larger integer is more likely a value of C than a count
_TIE_TOLERANCE = 1e-12  # mean scores that differ only by rounding are tied
_KERNEL_PARAMETERS = "kernel", "gamma", "degree", "coef0", "rank"
_OTHER_PARAMETERS = "loss", "epsilon", "nu", "class_weight", "fit_intercept", "multiclass"


class Candidate(NamedTuple):
    """A setting of the parameters other than C, and the values of C to try with it."""

    params: dict[str, Any]
    Cs: Array

    @property
    def kernel_key(self) -> tuple[tuple[str, int], ...]:
        """Equal for candidates that take the same kernel parameters from the grid."""
        return tuple(
            (name, id(value))
            for name, value in self.params.items()
            if name.partition("__")[0] in _KERNEL_PARAMETERS
        )


def list_candidates(param_grid: Any, Cs: Any, estimator_params: set[str]) -> list[Candidate]:
    """The grid's points in `ParameterGrid`'s order. Its values of "C" replace `Cs`."""
    with translate_sklearn_errors():
        grids = ParameterGrid({} if param_grid is None else param_grid).param_grid
    require(len(grids) > 0, repr(param_grid), "param_grid must have at least one dict")
    searchable = [
        name for name in _KERNEL_PARAMETERS + _OTHER_PARAMETERS if name in estimator_params
    ]
    candidates = []
    for grid in grids:
        # Lists keep the identity of their values, which arrays would create on each access.
        values = {name: list(values) for name, values in grid.items()}
        grid_Cs = _convert_to_Cs(values.pop("C", Cs))
        for name in values:
            if name not in searchable and not str(name).startswith(("kernel__", "loss__")):
                raise InputError(
                    f"param_grid cannot search {name!r}. It takes C, {', '.join(searchable)}, "
                    f"kernel__name and loss__name."
                )
        if any(is_default(kernel, "precomputed") for kernel in values.get("kernel", ())):
            raise InputError("param_grid cannot hold 'precomputed', which changes what X means.")
        candidates += [Candidate(params, grid_Cs) for params in ParameterGrid(values)]
    return candidates


def _convert_to_Cs(Cs: Any) -> Array:
    if isinstance(Cs, Integral):
        count = int(Cs)
        require(0 < count <= _MAX_C_COUNT, count, f"A count Cs must be 1 to {_MAX_C_COUNT}")
        return np.logspace(-2, 3, count)
    values = convert_to_floats(Cs, "Cs")
    require(values.ndim == 1 and values.size > 0, Cs, "Cs must be a count or a list of values")
    require(values > 0, values, "Cs must be positive")
    return values


def select_best(candidates: list[Candidate], scores: list[Array]) -> tuple[int, int]:
    """The indices of the best candidate and of its C. Ties go to the smallest C, then the first."""
    means = [fold_scores.mean(axis=0) for fold_scores in scores]
    if np.isnan(all_means := np.concatenate(means)).all():
        raise InputError(
            "Every C has a score of NaN in some fold. Use larger folds or another scoring."
        )
    best = np.nanmax(all_means)
    threshold = best - _TIE_TOLERANCE * abs(best) if np.isfinite(best) else best
    return min(
        (candidate.Cs[column], index, int(column))
        for index, candidate in enumerate(candidates)
        for column in np.flatnonzero(means[index] >= threshold)
    )[1:]


def build_cv_results(candidates: list[Candidate], scores: list[Array]) -> dict[str, Any]:
    """The columns of `GridSearchCV.cv_results_` but the times, with a row for each setting."""
    params = [{"C": float(C), **each.params} for each in candidates for C in each.Cs]
    table = np.hstack(scores)
    means = table.mean(axis=0)
    names = dict.fromkeys(name for setting in params for name in setting)
    return {
        "params": params,
        **{f"param_{name}": [setting.get(name) for setting in params] for name in names},
        **{f"split{index}_test_score": row for index, row in enumerate(table)},
        "mean_test_score": means,
        "std_test_score": table.std(axis=0),
        "rank_test_score": rankdata(np.where(np.isnan(means), np.inf, -means), "min").astype(int),
    }
