"""Units in which a conic solver sees numbers near 1. Without them it fails on ordinary data."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cvxkernel._arrays import Array, compute_max_abs
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.problems.standard import StandardForm


@dataclass(frozen=True)
class Scales:
    """The sizes of z and of p."""

    z: float
    p: float

    def is_close(self, other: Scales) -> bool:
        return bool(abs(np.log10(self.z / other.z)) < 1 and abs(np.log10(self.p / other.p)) < 1)

    def scale_function(self, function: ScalarFunction) -> ScalarFunction:
        return compose_affine(function, 1 / (self.z * self.p), self.z)


def estimate_usual_magnitude(values: Array | list[float], default: float) -> float:
    """A usual magnitude, rounded to a power of two so that scaling by it is exact."""
    sizes = np.abs(values)
    significant = sizes[np.isfinite(sizes) & (sizes > 1e-3 * compute_max_abs(sizes))]
    return float(2.0 ** np.round(np.log2(np.median(significant) if significant.size else default)))


def measure_scales(z: Array, p: Array, default: Scales) -> Scales:
    return Scales(estimate_usual_magnitude(z, default.z), estimate_usual_magnitude(p, default.p))


@np.errstate(all="ignore")
def estimate_initial_scales(form: StandardForm) -> list[Scales]:
    """From the losses alone, and from fitting each row by itself."""
    function, zeros = form.function, np.zeros(form.size)
    curvature = form.lam / (form.gram.diagonal.mean() or 1.0)
    prox = function.compute_prox(zeros, 0.0, curvature)
    argument_scale = estimate_usual_magnitude([function.estimate_argument_scale(prox.x)], 1.0)
    row_scales = measure_scales(
        prox.x, prox.slope, Scales(argument_scale, curvature * argument_scale)
    )
    size = max(row_scales.z, min(argument_scale, 1e3 * row_scales.z))
    return [
        Scales(
            size, estimate_usual_magnitude([function.estimate_typical_slope(zeros)], row_scales.p)
        ),
        row_scales,
    ]


def scale_standard_form(form: StandardForm, scales: Scales) -> StandardForm:
    blocks = [
        block._replace(function=scales.scale_function(block.function)) for block in form.blocks
    ]
    lam = form.lam * scales.z / scales.p
    return replace(form, blocks=blocks, lam=lam, q=form.q / scales.p, constant=0.0)
