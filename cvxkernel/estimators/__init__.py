"""scikit-learn estimators for any loss and any kernel."""

from importlib.util import find_spec

from cvxkernel.errors import MissingExtraError

if find_spec("sklearn") is None:
    raise MissingExtraError("scikit-learn", "sklearn")

from cvxkernel.estimators.classifier import KernelClassifier
from cvxkernel.estimators.one_class import KernelOneClass
from cvxkernel.estimators.prediction import NotFittedError
from cvxkernel.estimators.regressor import KernelRegressor
from cvxkernel.estimators.search import KernelClassifierCV, KernelRegressorCV

__all__ = [
    "KernelClassifier",
    "KernelClassifierCV",
    "KernelOneClass",
    "KernelRegressor",
    "KernelRegressorCV",
    "NotFittedError",
]
