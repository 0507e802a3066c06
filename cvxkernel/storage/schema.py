"""The names that a saved file uses, and the classes and attributes that they stand for.

The keys of these tables are the file format: never change one. After renaming a class or an
attribute, change the value. To make a new kernel storable, add its tag to `RECORDS`.
"""

from cvxkernel.duality.certificate import Certificate, Residual
from cvxkernel.kernels.base import Constant, Kernel, Product, Sum
from cvxkernel.kernels.derivative import DerivativeKernel
from cvxkernel.kernels.dot import Linear, Polynomial
from cvxkernel.kernels.expansion import Expansion
from cvxkernel.kernels.stationary import RBF, Laplacian, Matern
from cvxkernel.parsing.predictor import Predictor

FORMAT_NAME, MAX_VERSION = "cvxkernel", 2

# Tag -> (class, {field in the file: attribute and constructor argument}).
RECORDS: dict[str, tuple[type, dict[str, str]]] = {
    "RBF": (RBF, {"columns": "columns", "gamma": "gamma"}),
    "Laplacian": (Laplacian, {"columns": "columns", "gamma": "gamma"}),
    "Matern": (Matern, {"columns": "columns", "length_scale": "length_scale", "nu": "nu"}),
    "Linear": (Linear, {"columns": "columns"}),
    "Polynomial": (
        Polynomial,
        {"columns": "columns", "degree": "degree", "gamma": "gamma", "coef0": "coef0"},
    ),
    "Constant": (Constant, {"columns": "columns", "value": "value"}),
    "Sum": (Sum, {"columns": "columns", "left": "left", "right": "right"}),
    "Product": (Product, {"columns": "columns", "left": "left", "right": "right"}),
    "DerivativeKernel": (DerivativeKernel, {"base": "base"}),
    "Expansion": (
        Expansion,
        {
            "kernel": "kernel",
            "centres": "centres",
            "weights": "weights",
            "width": "column_count",
            "names": "column_names",
        },
    ),
    "Predictor": (Predictor, {"expansions": "expansions", "intercept": "intercept"}),
    "Certificate": (
        Certificate,
        {
            "ok": "ok",
            "primal": "primal",
            "dual": "dual",
            "gap": "gap",
            "relative_gap": "relative_gap",
            "scale": "scale",
            "rounding": "rounding",
            "tol": "tol",
            "conditions": "conditions",
            "notes": "notes",
        },
    ),
    "Residual": (
        Residual,
        {
            "name": "name",
            "formula": "formula",
            "residual": "residual",
            "ok": "ok",
            "worst": "worst",
            "samples": "samples",
        },
    ),
}

# Field in the file -> attribute and constructor argument of `Solution`. The file also has the
# fields "support", "margin" and "bias", which a `Solution` computes.
SOLUTION_FIELDS = {
    "status": "status",
    "value": "value",
    "values": "values",
    "certificate": "certificate",
    "solver": "solver",
    "form": "form",
    "reason": "reason",
    "c": "c",
    "P": "P",
    "z": "z",
    "history": "history",
    "iterations": "iterations",
}

# Kind in the file -> class in `cvxkernel.estimators`, which is imported only on demand. An
# estimator's parameters and fitted attributes are public API, and are stored under their own names.
ESTIMATOR_KINDS = {
    "KernelClassifier": "KernelClassifier",
    "KernelClassifierCV": "KernelClassifierCV",
    "KernelOneClass": "KernelOneClass",
    "KernelRegressor": "KernelRegressor",
    "KernelRegressorCV": "KernelRegressorCV",
}

# Estimator parameter -> (the format version that added it, its default). A default is not stored,
# so that a model that does not use the parameter stays readable by earlier releases.
ADDED_PARAMETERS = {
    "assume_psd": (2, False),
    "break_ties": (2, False),
    "param_grid": (2, None),
    "time_limit": (2, None),
    "verbose": (2, False),
}


def get_kernel_version(kernel: Kernel | None) -> int:
    """The lowest format version that holds the kernel: 2 added derivatives and a list of gamma."""
    if isinstance(kernel, Sum | Product):
        return max(get_kernel_version(kernel.left), get_kernel_version(kernel.right))
    has_gamma_list = isinstance(getattr(kernel, "gamma", None), tuple)
    return 2 if has_gamma_list or isinstance(kernel, DerivativeKernel) else 1


# The format version that added the kind "Composite": one of scikit-learn's estimators around ours.
COMPOSITE_VERSION = 2

# What a composite may name besides skops's defaults, which are scikit-learn's public estimators and
# NumPy's types and ufuncs. None of these reads a file, imports a module or evaluates a string.
_TRUSTED_BY_MODULE = {
    "cvxkernel.storage.composite": "Reference",
    "builtins": "object",
    "numpy": "dtype",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "make_column_selector",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    "sklearn.metrics._classification": (
        "accuracy_score balanced_accuracy_score brier_score_loss "
        "cohen_kappa_score f1_score fbeta_score hinge_loss jaccard_score log_loss "
        "matthews_corrcoef precision_score recall_score"
    ),
    "sklearn.metrics._ranking": "average_precision_score roc_auc_score top_k_accuracy_score",
    "sklearn.metrics._regression": (
        "d2_absolute_error_score d2_pinball_score explained_variance_score max_error "
        "mean_absolute_error mean_absolute_percentage_error mean_gamma_deviance mean_pinball_loss "
        "mean_poisson_deviance mean_squared_error mean_squared_log_error median_absolute_error "
        "r2_score root_mean_squared_error root_mean_squared_log_error"
    ),
    "sklearn.metrics._scorer": "_MultimetricScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._split": (
        "GroupKFold GroupShuffleSplit KFold LeaveOneGroupOut LeaveOneOut LeavePGroupsOut LeavePOut "
        "PredefinedSplit RepeatedKFold RepeatedStratifiedKFold ShuffleSplit StratifiedGroupKFold "
        "StratifiedKFold StratifiedShuffleSplit TimeSeriesSplit _CVIterableWrapper"
    ),
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}
TRUSTED_NAMES = [
    f"{module}.{name}" for module, names in _TRUSTED_BY_MODULE.items() for name in names.split()
]

# A reader of version 1 would predict from the first column of a row-wise or multi-output estimator.
MULTIOUTPUT_VERSION = 2
