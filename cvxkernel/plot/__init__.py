"""matplotlib plots of losses, fits and checks. Each takes `ax=` and returns it."""

from importlib.util import find_spec

from cvxkernel.errors import MissingExtraError

if find_spec("matplotlib") is None:
    raise MissingExtraError("matplotlib", "plot")

from cvxkernel.plot.diagnostics import gap, multipliers, path
from cvxkernel.plot.fits import fit
from cvxkernel.plot.losses import loss
from cvxkernel.plot.subdifferentials import optimality

__all__ = ["fit", "gap", "loss", "multipliers", "optimality", "path"]
