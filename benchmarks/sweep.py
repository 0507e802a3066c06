"""How often random models are certified to 1e-8, and whether any is marked optimal wrongly."""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import cvxkernel as ck

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from large_models import find_false_claim, make_large_case
from model_families import run_random_model
from random_models import is_wrongly_optimal, make_random_case, solve_with_clarabel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="constrained models of 501+ rows")
    parser.add_argument("--families", action="store_true", help="the gallery's families of models")
    parser.add_argument("--seeds", type=int, nargs=2, help="from, to")
    parser.add_argument("--rows", type=int, nargs=2, help="from, to")
    parser.add_argument("--time-limit", type=float, default=3.0, help="seconds per large model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.large:
        seeds, sizes = options.seeds or (0, 1000), options.rows or (501, 3000)
        counts = sweep_large_models(range(*seeds), sizes, options.time_limit)
    elif options.families:
        counts = sweep_families(range(*options.seeds or (0, 500)), options.rows or (20, 150))
    else:
        counts = sweep_small_models(range(*options.seeds or (0, 2000)), options.rows or (5, 120))
    for name, count in counts.items():
        print(f"{count:5d} {name}")


def sweep_large_models(seeds, sizes, time_limit):
    counts = Counter({"false claims": 0})
    for seed in seeds:
        case = make_large_case(seed, sizes)
        solution = ck.solve(case.problem, time_limit=time_limit)
        false_claim = find_false_claim(case, solution)
        counts[solution.status] += 1
        counts["false claims"] += false_claim is not None
        if false_claim or solution.status not in ("optimal", "infeasible"):
            verdict = f"WRONG: {false_claim}" if false_claim else solution.status
            gap = solution.certificate.relative_gap if solution.certificate is not None else 0.0
            seconds = case.problem.solver_stats.solve_time
            print(f"{case.description}: {verdict}, gap {gap:.0e}, {seconds:.1f} s", flush=True)
    return counts


def sweep_families(seeds, sizes):
    counts = Counter({"false claims": 0})
    for seed in seeds:
        description, solution, false_claim = run_random_model(seed, sizes)
        counts[solution.status] += 1
        counts["false claims"] += false_claim is not None
        if false_claim or solution.status != "optimal":
            verdict = f"WRONG: {false_claim}" if false_claim else solution.status
            print(f"{description}: {verdict}", flush=True)
    return counts


def sweep_small_models(seeds, sizes):
    counts = Counter()
    for seed in seeds:
        case = make_random_case(seed, sizes)
        solution, reference = ck.solve(case.problem), solve_with_clarabel(case)
        is_wrong = is_wrongly_optimal(case, solution, reference)
        counts["marked optimal wrongly"] += is_wrong
        counts["Clarabel solves"] += reference is not None
        counts["of those are certified"] += reference is not None and solution.status == "optimal"
        if is_wrong or solution.status != "optimal":
            certificate, verdict = solution.certificate, "WRONG" if is_wrong else solution.status
            rounding = certificate.rounding / certificate.scale
            errors = f"gap {certificate.relative_gap:.0e}, rounding {rounding:.0e}"
            print(f"{case.description}: {verdict}, {errors}", flush=True)
    return counts


if __name__ == "__main__":
    main()
