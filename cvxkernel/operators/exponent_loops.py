"""The compiled exponential of stored exponents."""

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop
from cvxkernel.operators.rbf_loops import compute_exp2


@compile_loop
def exponentiate(exponents: Array, factor: float, out: Array) -> None:
    """out = 2^(factor * exponents), for flat arrays and products that are not positive."""
    for i in range(exponents.size):
        out[i] = compute_exp2(factor * exponents[i])
