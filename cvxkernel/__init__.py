"""Kernel learning in cvxpy: write a loss in one line; get its dual, a certificate and a solver."""

import importlib as _importlib
from types import ModuleType as _ModuleType

import cvxpy as _cp

from cvxkernel.checks.audit import audit
from cvxkernel.checks.calibration import Calibration, check_calibration
from cvxkernel.checks.certify import certify
from cvxkernel.checks.cross_check import cross_check
from cvxkernel.checks.loss_check import LossCheck, check_loss
from cvxkernel.checks.regularity import Regularity, regularity
from cvxkernel.checks.report import CrossCheck, Row, Table
from cvxkernel.duality.certificate import Certificate, Conditions, Residual
from cvxkernel.dualization.conjugate import conjugate
from cvxkernel.dualization.dual import Dual, Multipliers, dual
from cvxkernel.errors import (
    CvxKernelError,
    FileError,
    IndefiniteError,
    InputError,
    InputTypeError,
    KernelError,
    MissingExtraError,
    MissingFileError,
    ModelError,
    NotConvexError,
    ParameterError,
    SolverError,
    StorageError,
    TooLargeError,
)
from cvxkernel.formatting.problem import OptimalityConditions
from cvxkernel.kernels.base import Kernel
from cvxkernel.kernels.derivative import Derivative
from cvxkernel.kernels.dot import Linear, Polynomial
from cvxkernel.kernels.gram import Gram, kernel_norm, kernel_quad
from cvxkernel.kernels.stationary import RBF, Laplacian, Matern
from cvxkernel.losses.decorator import loss
from cvxkernel.losses.definition import Loss
from cvxkernel.losses.insensitive import (
    epsilon_insensitive,
    extended_loss,
    generalized_insensitive,
    svr_loss,
)
from cvxkernel.losses.margin import dwd, exponential, generalized_hinge, hinge, logistic
from cvxkernel.losses.multiclass import crammer_singer, multinomial
from cvxkernel.losses.residual import (
    absolute,
    expectile,
    huber,
    interval,
    pinball,
    poisson,
    squared,
)
from cvxkernel.losses.rowwise import RowwiseLoss
from cvxkernel.parsing.predictor import Predictor
from cvxkernel.solvers.path import path
from cvxkernel.solvers.solution import Solution
from cvxkernel.solvers.solve import solve
from cvxkernel.solvers.solve import solve_method as _solve_method
from cvxkernel.storage.files import load, save
from cvxkernel.symbolic.formula import ConjugateFormula, RowwiseConjugateFormula

__version__ = "0.1.0"
__all__ = [
    "RBF",
    "Calibration",
    "Certificate",
    "Conditions",
    "ConjugateFormula",
    "CrossCheck",
    "CvxKernelError",
    "Derivative",
    "Dual",
    "FileError",
    "Gram",
    "IndefiniteError",
    "InputError",
    "InputTypeError",
    "Kernel",
    "KernelError",
    "Laplacian",
    "Linear",
    "Loss",
    "LossCheck",
    "Matern",
    "MissingExtraError",
    "MissingFileError",
    "ModelError",
    "Multipliers",
    "NotConvexError",
    "OptimalityConditions",
    "ParameterError",
    "Polynomial",
    "Predictor",
    "Regularity",
    "Residual",
    "Row",
    "RowwiseConjugateFormula",
    "RowwiseLoss",
    "Solution",
    "SolverError",
    "StorageError",
    "Table",
    "TooLargeError",
    "absolute",
    "audit",
    "certify",
    "check_calibration",
    "check_loss",
    "conjugate",
    "crammer_singer",
    "cross_check",
    "dual",
    "dwd",
    "epsilon_insensitive",
    "expectile",
    "exponential",
    "extended_loss",
    "generalized_hinge",
    "generalized_insensitive",
    "hinge",
    "huber",
    "interval",
    "kernel_norm",
    "kernel_quad",
    "load",
    "logistic",
    "loss",
    "multinomial",
    "path",
    "pinball",
    "poisson",
    "regularity",
    "save",
    "solve",
    "squared",
    "svr_loss",
]

_cp.Problem.register_solve("cvxkernel", _solve_method)


def __getattr__(name: str) -> _ModuleType:
    """The modules that need an extra are imported on first use."""
    if name in ("estimators", "plot"):
        return _importlib.import_module(f"cvxkernel.{name}")
    raise AttributeError(f"module 'cvxkernel' has no attribute {name!r}")
