"""Calling cvxpy's solvers through its private API, so that Ctrl-C stops each of them."""

import ctypes
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import cvxpy as cp
import scipy.sparse as sp
from cvxpy.reductions.solution import failure_solution
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import dims_to_solver_cones
from cvxpy.reductions.solvers.defines import SOLVER_MAP_CONIC, SOLVER_MAP_QP
from cvxpy.reductions.solvers.solving_chain import _validate_problem_data

_POLL_SECONDS = 0.01
# These solvers catch SIGINT themselves, and cvxpy reports the result as a failure.
_INTERRUPT_TESTS: dict[str, Callable[[Any], bool]] = {
    cp.SCS: lambda raw: raw["info"]["status_val"] == -5,
    cp.ECOS: lambda raw: raw["info"]["exitFlag"] == -4,
    cp.OSQP: lambda raw: raw.info.status_val == 10,
}
# The `signal` module does not see a handler that C code has installed; Python's C API does.
_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def solve_unchecked(problem: Any, solver: str, options: dict[str, Any]) -> Any:
    """Solve and return cvxpy's raw solution: no warning, and no evaluation of the objective."""
    options = dict(options)
    verbose = options.pop("verbose", False)
    data, chain, inverse = problem.get_problem_data(solver, solver_opts=options)
    if not problem.variables():
        return chain.invert(chain.solve_via_data(problem, data), inverse)
    _validate_problem_data(data)
    if solver == cp.CLARABEL:
        raw = _run_clarabel(data, chain.solver.parse_solver_opts(verbose, options))
        if raw is None:
            return failure_solution(cp.SOLVER_ERROR)
    else:
        raw = _run_interruptibly(
            lambda: chain.solve_via_data(problem, data, False, verbose, options)
        )
    if solver in _INTERRUPT_TESTS and _INTERRUPT_TESTS[solver](raw):
        raise KeyboardInterrupt
    return chain.invert(raw, inverse)


def _run_interruptibly[Result](work: Callable[[], Result]) -> Result:
    """Run `work` on another thread, since Python handles Ctrl-C only between its own instructions.

    SCS, ECOS and OSQP install a handler for SIGINT, and lose a signal that arrives during their
    set-up. So Python's handler is put back while they run, and theirs is called to stop them.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    def stop_solver() -> None:
        while (
            solver_handler not in (own_handler, signal.SIG_DFL, signal.SIG_IGN)
            and wait([future], _POLL_SECONDS).not_done
        ):
            _SignalHandler(solver_handler)(signal.SIGINT)

    if threading.current_thread() is not threading.main_thread():
        return work()
    own_handler = solver_handler = _get_handler(signal.SIGINT)
    try:
        threading.Thread(target=run, daemon=True).start()
        while wait([future], _POLL_SECONDS).not_done:
            if _get_handler(signal.SIGINT) != own_handler:
                solver_handler = _set_handler(signal.SIGINT, own_handler)
    except KeyboardInterrupt:
        threading.Thread(target=stop_solver, daemon=True).start()
        raise
    return future.result()


def _run_clarabel(data: dict[str, Any], settings: Any) -> Any:
    """cvxpy's interface has no way to stop Clarabel between iterations. None if it panics."""
    import clarabel

    size, stop = data["c"].size, threading.Event()
    quadratic = sp.triu(data.get("P", sp.csc_array((size, size))), format="csc")

    def solve() -> Any:
        cones = dims_to_solver_cones(data["dims"])
        solver = clarabel.DefaultSolver(quadratic, data["c"], data["A"], data["b"], cones, settings)
        solver.set_termination_callback(lambda info: stop.is_set())
        return solver.solve()

    try:
        return _run_interruptibly(solve)
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # a Rust panic, whose class is not importable
            raise
        return None
    finally:
        stop.set()


def takes_quadratic_objective(solver: str) -> bool:
    interface = SOLVER_MAP_CONIC.get(solver) or SOLVER_MAP_QP.get(solver)
    return bool(interface and interface.supports_quad_obj())


def is_installed(solver: str) -> bool:
    interface = SOLVER_MAP_CONIC.get(solver) or SOLVER_MAP_QP.get(solver)
    return bool(interface and interface.is_installed())
