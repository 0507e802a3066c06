import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

from cvxkernel.solvers.batch.solver import COMPILATION_POLICY


@pytest.fixture(scope="session")
def load_published_dataset():
    """Reads the published data sets that docs/benchmarks.md lists, if CVXKERNEL_DATA has them."""

    def load(name):
        if "CVXKERNEL_DATA" not in os.environ:
            pytest.skip("CVXKERNEL_DATA is not set")
        X, y = load_svmlight_file(str(Path(os.environ["CVXKERNEL_DATA"]) / f"{name}.svm.gz"))
        return X.toarray(), y

    return load


@pytest.fixture(autouse=True)
def reset_compilation_policy():
    """Which solver a small fit uses must not depend on the tests that ran before."""
    COMPILATION_POLICY.problem_count = 0


@pytest.fixture
def rng():
    return np.random.default_rng(0)
