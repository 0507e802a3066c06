"""One exact RBF fit on a GPU or on Dask workers, against the same fit on this machine's cores.

python benchmarks/scale_out.py --rows 100000 --on 1 2 2-kill cpu
python benchmarks/scale_out.py --rows 200000 --on cuda cpu
"""

import argparse
import os
import signal
import threading
import time
from contextlib import ExitStack

import cvxpy as cp
import numpy as np

import cvxkernel as ck

FEATURE_COUNT = 20


@ck.loss
def smoothed_hinge(z, y):
    return cp.huber(cp.pos(1 - cp.multiply(y, z)), 0.5)


def make_data(row_count):
    """A curved boundary with label noise near it."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, FEATURE_COUNT))
    score = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:8].sum(axis=1) / 2
    return X, np.where(score + 0.2 * rng.normal(size=row_count) > 0, 1.0, -1.0)


def fit_model(X, y, loss, tol, **location):
    K = ck.Gram(X, ck.RBF(1 / FEATURE_COUNT), **location)
    c, b = cp.Variable(len(y)), cp.Variable()
    objective = cp.sum(loss(K @ c + b, y)) + 0.5 * ck.kernel_quad(c, K)
    return ck.solve(cp.Problem(cp.Minimize(objective)), tol=tol)


def start_client(stack, worker_count):
    from distributed import Client

    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    return stack.enter_context(Client(n_workers=worker_count, **options))


def count_traffic(client):
    """A list that receives the bytes sent and returned by each sharded product."""
    submit, gather, sent, traffic = client.submit, client.gather, [], []

    def count_submit(function, *arguments, **options):
        sent.extend(getattr(x, "nbytes", 0) for x in arguments if isinstance(x, np.ndarray))
        return submit(function, *arguments, **options)

    def count_gather(futures):
        results = gather(futures)
        traffic.append((sum(sent), sum(x.nbytes for x in results)))
        sent.clear()
        return results

    client.submit, client.gather = count_submit, count_gather
    return traffic


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--on", nargs="+", default=["cpu"], help="cpu, cuda, N workers or N-kill")
    parser.add_argument("--loss", choices=["hinge", "own"], default="hinge")
    parser.add_argument("--tol", type=float, default=1e-6)
    options = parser.parse_args()
    (X, y), loss = make_data(options.rows), ck.hinge if options.loss == "hinge" else smoothed_hinge
    seconds = 0.0
    for name in options.on:
        with ExitStack() as stack:
            location, traffic = {"device": name}, []
            if name[0].isdigit():
                location = {"client": start_client(stack, int(name.removesuffix("-kill")))}
                traffic = count_traffic(location["client"])
            fit_model(X[:12_000], y[:12_000], loss, options.tol, **location)  # loads compiled code
            traffic.clear()
            if name.endswith("-kill"):  # halfway through the time of the previous fit
                process_id = min(location["client"].run(os.getpid).values())
                threading.Timer(seconds / 2, os.kill, (process_id, signal.SIGKILL)).start()
            started = time.perf_counter()
            solution = fit_model(X, y, loss, options.tol, **location)
            seconds = time.perf_counter() - started
        print(
            f"{name:7s} {options.rows} rows, {options.loss}: {seconds:6.2f} s, {solution.status}, "
            f"value {solution.value:.8g}, gap {solution.certificate.relative_gap:.0e}, "
            f"{np.count_nonzero(solution.c)} coefficients, {solution.iterations} iterations",
            flush=True,
        )
        if traffic:
            sent, returned = np.mean(traffic, axis=0) / 1e3
            print(f"        {len(traffic)} products: {sent:.0f} kB out, {returned:.0f} kB in, each")


if __name__ == "__main__":
    main()
