"""scikit-learn's own SVM tests, run against our estimators: python benchmarks/sklearn_suite.py

It runs the installed sklearn/svm/tests/test_svm.py and test_sparse.py with `SVC`, `NuSVC`, `SVR`,
`NuSVR` and `OneClassSVM` replaced by subclasses that only translate arguments. Each failure must
match a row of the table "Differences from scikit-learn" in docs/estimators.md, or differ only in
the wording of a message. The exit status is 1 if one does not. Other arguments go to pytest.
"""

import inspect
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from sklearn import svm

from cvxkernel.estimators import KernelClassifier, KernelOneClass, KernelRegressor

REPLACEMENTS = {
    "SVC": KernelClassifier,
    "NuSVC": KernelClassifier,
    "SVR": KernelRegressor,
    "NuSVR": KernelRegressor,
    "OneClassSVM": KernelOneClass,
}
WORDING, UNEXPLAINED = "Message wording", "UNEXPLAINED"
# (row of the manual's table, pattern of the test's name, pattern of its error)
DIFFERENCES = [
    ("Indefinite kernels", "sigmoid", "IndefiniteError"),
    ("Negative weights", "negative_", "sample_weight must not be negative"),
    ("Degenerate models", "oneclasssvm|OneClassSVM", "The fitted function is 0"),
    ("`probability`", "", "predict_proba is not available"),
    ("`probability`", "hasattr_predict_proba", r"where False = hasattr"),
    ("`probability`", "probability_raises_futurewarning|probA_probB", "DID NOT WARN"),
    ("Rounding", "libsvm_parameters|test_precomputed", r"absolute difference .*?: \S+e-[12]\d "),
    # It relies on a decision value of exactly 0 between two classes of equal size.
    ("Rounding", "ovr_tie_breaking", "assert not"),
    ("Sparse input", "test_bad_input|test_sparse_precomputed", "DID NOT RAISE"),
    ("Kernel functions", "test_svr_errors", "must return one row per row of A"),
    # Its kernel is right only if both arguments are the same list.
    ("Kernel functions", "custom_kernel_not_array_input", "IndexError"),
    ("Private attributes", "", "has no attribute '_"),
    ("Private attributes", "tweak_params", r"ACTUAL: array\(\[1\]\)"),
    (WORDING, "mask_all_samples", "Actual message: 'All the weights are zero"),
    (WORDING, "nonfinite_params", "Regex pattern did not match.*overflows"),
    (WORDING, "convergence_warnings|timeout", "ConvergenceWarning.*iterations was reached"),
]
fitted_estimators = []


def make_adapter(name, estimator_class):
    """A subclass with scikit-learn's signature and defaults. It drops arguments that we lack."""
    signature = inspect.signature(getattr(svm, name).__init__)
    supported = inspect.signature(estimator_class.__init__).parameters

    class Adapter(estimator_class):
        def __init__(self, **arguments):
            bound = signature.bind(self, **arguments)
            bound.apply_defaults()
            # scikit-learn's tol bounds a KKT violation, so its default is not a value for ours.
            bound.arguments["tol"] = arguments.get("tol", supported["tol"].default)
            super().__init__(**{k: v for k, v in bound.kwargs.items() if k in supported})

        @classmethod
        def _get_param_names(cls):
            return sorted(signature.parameters.keys() & supported.keys() - {"self"})

        def fit(self, *arguments, **keywords):
            fitted_estimators.append(name)
            return super().fit(*arguments, **keywords)

    Adapter.__name__ = Adapter.__qualname__ = name
    return Adapter


class OutcomeRecorder:
    """A pytest plugin that assigns each test to passed, not applicable, or a difference."""

    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_setup(self, item):
        fitted_estimators.clear()

    def pytest_runtest_makereport(self, item, call):
        if call.when != "call":
            return
        if call.excinfo is None:
            outcome = "Passed" if fitted_estimators else "Not applicable: fits none of the five"
            self.outcomes[item.nodeid] = outcome, ""
            return
        error = " ".join(call.excinfo.exconly().split())
        matches = (
            row
            for row, name_pattern, error_pattern in DIFFERENCES
            if re.search(name_pattern, item.name) and re.search(error_pattern, error)
        )
        self.outcomes[item.nodeid] = next(matches, UNEXPLAINED), error


def main():
    manual = (Path(__file__).parents[1] / "docs" / "estimators.md").read_text()
    missing_rows = {row for row, _, _ in DIFFERENCES if f"\n| {row} |" not in manual} - {WORDING}
    if missing_rows:
        sys.exit(f"The manual's table lacks the rows {sorted(missing_rows)}.")
    for name, estimator_class in REPLACEMENTS.items():
        setattr(svm, name, make_adapter(name, estimator_class))
    recorder, directory = OutcomeRecorder(), Path(svm.__file__).parent / "tests"
    files = [str(directory / name) for name in ("test_svm.py", "test_sparse.py")]
    options = ["-q", "--tb=no", "--no-summary", "-p", "no:cacheprovider", "-c", os.devnull]
    pytest.main([*files, *options, *sys.argv[1:]], plugins=[recorder])
    for test, (outcome, error) in recorder.outcomes.items():
        if outcome == UNEXPLAINED:
            print(f"{test.partition('::')[2]}: {error[:420]}")
    counts = Counter(outcome for outcome, _ in recorder.outcomes.values())
    print("\n| outcome | tests |\n|---|---|")
    for outcome, count in counts.most_common():
        print(f"| {outcome} | {count} |")
    sys.exit(UNEXPLAINED in counts or not counts)


if __name__ == "__main__":
    main()
