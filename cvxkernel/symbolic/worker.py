"""Calls with a timeout, in a child process. A thread that runs SymPy cannot be stopped."""

import atexit
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

type Worker = subprocess.Popen[bytes]

# Starting a worker takes a second, so it is reused. A forked child must not share its parent's.
_IDLE_WORKERS: dict[int, list[Worker]] = defaultdict(list)
_CLOCK_MARGIN = 0.02  # seconds; the parent must find the deadline passed when a worker exits
_COMMAND = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve()"


def call_with_deadline[Result](
    deadline: float, function: Callable[..., Result], *args: Any
) -> Result:
    """function(*args), or a TimeoutError once `time.time()` passes the deadline."""
    if time.time() >= deadline:
        raise TimeoutError
    worker = _acquire_worker()
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((deadline, pickle.dumps((function, args))), worker.stdin)
        worker.stdin.flush()
        result, error = pickle.load(worker.stdout)
    except BaseException as interruption:
        _stop_worker(worker)
        if not isinstance(interruption, EOFError | OSError | pickle.UnpicklingError):
            raise
        if time.time() >= deadline:
            raise TimeoutError from None
        raise ChildProcessError(f"The SymPy process exited with {worker.returncode}.") from None
    _IDLE_WORKERS[os.getpid()].append(worker)
    if error is not None:
        raise error
    return result


def _acquire_worker() -> Worker:
    with suppress(IndexError):
        while (worker := _IDLE_WORKERS[os.getpid()].pop()).poll() is not None:
            _stop_worker(worker)
        return worker
    command = [sys.executable, "-c", _COMMAND, *map(str, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _stop_worker(worker: Worker) -> None:
    with suppress(OSError), worker:  # closing a broken pipe raises
        worker.kill()


@atexit.register
def _stop_idle_workers() -> None:
    for worker in _IDLE_WORKERS.pop(os.getpid(), []):
        _stop_worker(worker)


def serve() -> None:
    """Answer requests until the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    warnings.simplefilter("ignore")
    responses, sys.stdout = sys.stdout.buffer, sys.stderr
    with open(os.devnull, "w") as null_device, suppress(EOFError, BrokenPipeError):
        while True:
            deadline, request = pickle.load(sys.stdin.buffer)
            # This watchdog needs neither the GIL nor a living parent.
            timeout = max(deadline - time.time(), 0.0) + _CLOCK_MARGIN
            faulthandler.dump_traceback_later(timeout, exit=True, file=null_device)
            try:
                function, args = pickle.loads(request)
                response = pickle.dumps((function(*args), None))
            except Exception as error:
                response = pickle.dumps((None, error))
            faulthandler.cancel_dump_traceback_later()
            responses.write(response)
            responses.flush()
