"""False claims, and the certified fraction, on conic problems with a known optimum or status."""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from conic_problems import check_certify, check_cross_check, check_solve, make_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 5000], help="from, to")
    parser.add_argument("--solve-only", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = Counter()
    for seed in range(*options.seeds):
        case = make_case(seed)
        status, claims = check_solve(case)
        counts[f"{case.status}: solve says {status}"] += 1
        if not options.solve_only:
            is_certified, more = check_certify(case, seed)
            is_ok, rows = check_cross_check(case)
            claims += more + rows
            counts[f"{case.status}: certify passes the constructed point"] += is_certified
            counts[f"{case.status}: cross_check is ok"] += is_ok
        counts["false claims"] += len(claims)
        if claims or status != case.status:
            print(f"{case.description}: {status}", *(f"FALSE: {c}" for c in claims), flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:5d} {name}")


if __name__ == "__main__":
    main()
