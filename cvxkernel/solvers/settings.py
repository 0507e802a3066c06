"""The parameters of the native solvers' outer loops."""

from dataclasses import dataclass

from cvxkernel.operators.cache_policy import CachePolicy

MIN_GAP_SCALE = 1e-300  # keeps a relative gap finite where the optimum is 0


@dataclass(frozen=True)
class SolverSettings:
    """Constants that concern a single inner routine are defined next to that routine."""

    tol: float  # the relative duality gap to certify
    cache: CachePolicy  # the memory that caches and factorisations may use

    # The driver.
    max_factorized_size: int = 3000  # the number of points up to which factorising K takes seconds
    max_low_rank: int = 400  # finding that K's rank is higher costs about one Newton step

    # The working-set method.
    max_stages: int = 12  # each ends in a float64 certificate; two or three are usual
    max_stalled_working_sets: int = 60  # the gap is not monotone, so this must be generous
    subspace_newton_gap: float = 0.02  # above this gap, the free rows change too fast for it

    # Newton's method.
    max_outer_iterations: int = 300  # a safeguard: the penalty reaches its maximum long before
    max_newton_steps: int = 60  # a subproblem that needs more has too large a penalty
    max_stalled_outer_iterations: int = 4  # few, since convergence is otherwise superlinear
    penalty_growth: float = 6.0  # faster growth gives fewer but harder subproblems
