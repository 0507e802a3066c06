"""The compiled bookkeeping of the working set, against plain NumPy.

A fault here would make the solver slow but not wrong, since the certificate comes afterwards.
"""

import numpy as np
import pytest

import cvxkernel as ck
from cvxkernel.solvers.smo.selection import BIN_COUNT, select_working_set, shrink_active_set
from cvxkernel.solvers.smo.working_set_hessian import WorkingSetHessian

pytestmark = pytest.mark.compiled


def make_histogram():
    return np.zeros(BIN_COUNT, np.int32)


@pytest.mark.parametrize("column_count", [0, 2])
def test_the_block_holds_the_working_sets_entries_after_any_update(rng, column_count):
    X, G = rng.normal(size=(900, 30)), rng.normal(size=(900, column_count))
    gram = ck.Gram(X, ck.RBF(0.02))
    expected = np.pad(np.array(gram) + G @ G.T, (0, 1))
    hessian, selected = WorkingSetHessian(gram.operator, G, column_count > 0, 900), np.zeros(0, int)
    for removed, added in [(0, 600), (40, 70), (200, 0), (0, 5), (30, 300), (690, 50), (0, 0)]:
        new_rows = rng.permutation(np.setdiff1d(np.arange(900), selected))[:added]
        selected = np.append(rng.permutation(selected)[removed:], new_rows)
        hessian.is_member[:900] = np.isin(np.arange(900), selected)
        hessian.update(new_rows)
        rows = hessian.slot_rows
        assert sorted(hessian.rows) == sorted(selected)
        assert np.abs(hessian.Q[: rows.size, : rows.size] - expected[rows][:, rows]).max() < 1e-5


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_shrinking_drops_only_rows_far_from_a_violation(rng, scale):
    original = scale * (rng.normal(size=(3, 3000)) - 2.5)
    active, violations, largest = np.arange(3000), original.copy(), original[:2].max(axis=0)
    count, max_up, max_down = shrink_active_set(active, violations, 0.3, 0.0, make_histogram())
    is_kept = np.isin(np.arange(3000), active[:count])
    limit = -1.7 * max(np.sort(largest)[-20], 0.3 * largest.max())
    assert count < 3000
    assert is_kept[largest > 0.93 * limit].all() and not is_kept[largest < limit].any()
    assert np.array_equal(violations[:, :count], original[:, is_kept])
    assert (max_up, max_down) == tuple(original[:2].max(axis=1))


@pytest.mark.parametrize("size", [200, 2000])
def test_selection_keeps_free_members_and_adds_violating_rows(rng, size):
    active, violations = rng.permutation(3000)[:2000], -rng.uniform(1, 2, size=(3, 2000))
    violations[0, :50] = -violations[1, :50]
    violations[0, 100:130] = violations[1, 130:160] = 1.0
    members = np.append(active[:100], np.setdiff1d(np.arange(3000), active)[:10])
    is_member, new_rows = np.isin(np.arange(3000), members), np.zeros(2000, np.intp)
    bins = np.zeros((3, 2000), np.int16)
    new_count, free_count = select_working_set(
        active, violations, size, 1.0, 0, members, is_member, new_rows, bins, make_histogram()
    )
    selected = np.flatnonzero(is_member)
    assert size - 3 <= selected.size <= size and np.isin(selected, active).all()
    assert is_member[active[:50]].all() and is_member[active[100:160]].all() and free_count == 50
    assert sorted(new_rows[:new_count]) == list(np.setdiff1d(selected, members))
