"""The memory that this process can still allocate. psutil reports the host's, not a container's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NEGLIGIBLE_BYTES = 2**27  # importing cvxpy takes as much, and a query takes a millisecond
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the limit, the usage, and the reclaimable page cache.
_CGROUP_FIELDS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_memory() -> int:
    """The available bytes: the minimum over the host and each cgroup that contains the process."""
    import psutil

    return max(min([psutil.virtual_memory().available, *_read_cgroup_headroom()]), 0)


def limit_cache_size(budget: float, needed_bytes: float) -> float:
    """`budget` in bytes, reduced to half the available memory if `needed_bytes` is large."""
    return budget if needed_bytes < _NEGLIGIBLE_BYTES else min(budget, get_available_memory() / 2)


def _read_cgroup_headroom() -> Iterator[int]:
    memberships = _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []
    for membership in memberships:
        _, controller, name = membership.split(":", 2)
        if controller not in _CGROUP_FIELDS:
            continue
        limit_file, usage_file, cache_key = _CGROUP_FIELDS[controller]
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            # A container does not mount every ancestor, and an unlimited group's limit is "max".
            with suppress(OSError, ValueError):
                limit, usage = (int((directory / f).read_text()) for f in (limit_file, usage_file))
                yield limit - usage + _read_statistic(directory, cache_key)


def _read_statistic(directory: Path, key: str) -> int:
    path = directory / "memory.stat"
    lines = path.read_text().splitlines() if path.exists() else []
    return int(dict(line.split() for line in lines).get(key, 0))
