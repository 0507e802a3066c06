"""Compiled loops that shrink the active set and select the working set from it.

Column k of `violations` holds the upward and downward KKT violation and the curvature of row
`active[k]`, as `pair_updates` defines them. Both loops find their thresholds in linear time, from
a histogram with logarithmic bins.
"""

from typing import Any

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop, compile_subroutine

BIN_COUNT = 2**13  # a float32's sign, exponent and four leading bits
_SELECTED = -1  # in place of a bin
_MIN_ACTIVE_COUNT = 50  # shrinking further saves no time
# A row is dropped if it satisfies its KKT conditions by this multiple of the violation of this
# rank. Later steps are unlikely to change its z by that much.
_SHRINKING_MARGIN, _SHRINKING_RANK = 1.7, 20
_CRITERION_SHARES = 0.3, 0.3, 0.4  # of the open slots: upward, downward, nearest to a violation
_MAX_RETAINED_FRACTION = 0.8  # of the working set; beyond it, half the free rows make way
_MEMBER_DISCOUNT = 0.3  # favours members as partners, since their entries of Q are cached


@compile_subroutine
def _compute_bin(value: float) -> int:
    """A bin in range(BIN_COUNT) that is monotone in `value`. Each is about 6% wide."""
    bits: Any = np.float32(value).view(np.int32)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> 19) + BIN_COUNT // 2


@compile_subroutine
def _find_threshold_bin(histogram: Array, count: int) -> tuple[int, int]:
    """The lowest bin of the `count` largest values, and its share of them. Clears all bins."""
    threshold = BIN_COUNT - 1
    while threshold > 0 and histogram[threshold] < count:
        count, threshold = count - histogram[threshold], threshold - 1
    for k in range(BIN_COUNT):
        histogram[k] = 0
    return threshold, count


@compile_loop
def shrink_active_set(
    active: Array, violations: Array, fraction: float, min_violation: float, histogram: Array
) -> tuple[int, float, float]:
    """Move the rows that stay active to the front; return their number and largest violations.

    The reference for `_SHRINKING_MARGIN` is at least `fraction` of the largest violation, and at
    least `min_violation`. With `fraction` 0, every row stays.
    """
    max_up = max_down = -np.inf
    for k in range(active.size):
        max_up, max_down = max(max_up, violations[0, k]), max(max_down, violations[1, k])
        histogram[_compute_bin(max(violations[0, k], violations[1, k]))] += 1
    threshold, reference = _find_threshold_bin(histogram, _SHRINKING_RANK)[0], max(max_up, max_down)
    for k in range(active.size):
        violation = max(violations[0, k], violations[1, k])
        reference = min(reference, violation) if _compute_bin(violation) >= threshold else reference
    limit = -_SHRINKING_MARGIN * max(reference, fraction * max(max_up, max_down), min_violation)
    count = 0
    for k in range(active.size):
        count += max(violations[0, k], violations[1, k]) > limit
    if fraction == 0 or count <= _MIN_ACTIVE_COUNT or count == active.size:
        return active.size, max_up, max_down
    count, max_up, max_down = 0, -np.inf, -np.inf
    for k in range(active.size):
        up, down = violations[0, k], violations[1, k]
        if max(up, down) > limit:
            active[count], violations[2, count] = active[k], violations[2, k]
            violations[0, count], violations[1, count] = up, down
            count, max_up, max_down = count + 1, max(max_up, up), max(max_down, down)
    return count, max_up, max_down


@compile_loop
def select_working_set(
    active: Array, violations: Array, size: int, max_curvature: float, seed: int, members: Array,
    is_member: Array, new_rows: Array, bins: Array, histogram: Array,
) -> tuple[int, int]:  # fmt: skip
    """Mark `size` rows in `is_member` in place of `members`, and list the additions in `new_rows`.

    Free members within `max_curvature` stay, and the other slots are filled by three criteria.
    The largest violations belong to neighbouring points, which one step corrects together, so each
    is multiplied by a random factor. Returns the numbers of additions and of free members.
    """
    random_state, free_count, open_count = np.int64(seed), 0, size
    for k in range(active.size):
        is_free = violations[0, k] == -violations[1, k]
        free_count += is_member[active[k]] & is_free & (violations[2, k] <= max_curvature)
    retention = 0.5 if free_count > _MAX_RETAINED_FRACTION * size else 1.0
    for k in range(active.size):
        random_state = random_state * 6364136223846793005 + 1442695040888963407  # Knuth's LCG
        factor = ((random_state >> 40) & 0xFFFFFF) / 2.0**24
        up, down, was_member = violations[0, k], violations[1, k], is_member[active[k]]
        bins[0, k] = _compute_bin(min(up * factor, up))
        bins[1, k] = _compute_bin(min(down * factor, down))
        discount = _MEMBER_DISCOUNT if was_member else 1.0
        bins[2, k] = _compute_bin(-abs(max(up, down)) * factor * discount)
        is_retained = was_member and up == -down and violations[2, k] <= max_curvature
        if (is_retained and factor < retention) or active.size <= size:
            bins[0, k] = bins[1, k] = bins[2, k] = _SELECTED
            open_count -= 1
    for criterion in range(3 if active.size > size else 0):
        for k in range(active.size):
            histogram[max(bins[criterion, k], 0)] += 1
        quota = int(open_count * _CRITERION_SHARES[criterion])
        threshold, tie_count = _find_threshold_bin(histogram, quota)
        for k in range(active.size):
            is_tie = bins[criterion, k] == threshold
            if bins[criterion, k] > threshold or (is_tie and tie_count > 0):
                tie_count -= is_tie
                bins[0, k] = bins[1, k] = bins[2, k] = _SELECTED
    new_count = free_count = 0
    for k in range(active.size):  # without branches, which would be mispredicted
        new_rows[new_count] = active[k]
        new_count += (bins[0, k] == _SELECTED) & ~is_member[active[k]]
    for k in range(members.size):
        is_member[members[k]] = False
    for k in range(active.size):
        is_member[active[k]] = bins[0, k] == _SELECTED
        free_count += (bins[0, k] == _SELECTED) & (violations[0, k] == -violations[1, k])
    return new_count, free_count
