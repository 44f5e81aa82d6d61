"""The CPUs and the memory that this process may use."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import psutil

from gramfit.exceptions import prefix_message

MEGABYTE = 2**20
_MAX_DEFAULT_BUDGET = 4096 * MEGABYTE
_MAX_UNCHECKED_BYTES = 64 * MEGABYTE
_INTERPRETER_BYTES = 200 * MEGABYTE  # including the libraries


@cache
def _get_cpu_quota(affinity_size: int) -> int:
    """joblib also follows a container's CPU quota, but is slow, so its answer is cached for each affinity."""
    return int(joblib.cpu_count())


def _count_all_cpus() -> int:
    return _get_cpu_quota(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0)


def _count_assigned_cpus() -> int:
    # joblib assigns CPUs to each of its workers through this variable.
    assigned = os.environ.get("OMP_NUM_THREADS", "")
    if assigned.isdecimal() and int(assigned):
        return min(_count_all_cpus(), int(assigned))
    return _count_all_cpus()


def resolve_n_jobs(n_jobs: int | None) -> int:
    """Return a thread count: None and -1 mean every CPU that the process may use, -2 all but one, and so on."""
    if n_jobs is None:
        return _count_assigned_cpus()
    return n_jobs if n_jobs > 0 else max(1, _count_assigned_cpus() + 1 + n_jobs)


def read_cgroup_limits(membership_path: Path, mount_directory: Path) -> list[int]:
    """Return the memory limits of the process's control groups and of their ancestors."""
    limits = []
    for line in membership_path.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            group_directory = Path(group.lstrip("/"))
            for directory in (group_directory, *group_directory.parents):
                with suppress(OSError, ValueError):  # not mounted, or "max"
                    limits.append(int((mount_directory / controllers / directory / file_name).read_text()))
    return limits


@cache
def _get_physical_limit() -> int:
    membership_path = Path("/proc/self/cgroup")
    limits = read_cgroup_limits(membership_path, Path("/sys/fs/cgroup")) if membership_path.exists() else []
    return min([int(psutil.virtual_memory().total), *limits])


def get_memory_limit() -> int:
    """Return the bytes that this process may use."""
    if sys.platform == "win32":
        return _get_physical_limit()
    import resource

    soft_limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    # The libraries alone reserve much address space, so only half of a soft limit counts.
    return min([_get_physical_limit(), *(limit // 2 for limit in soft_limits if limit != resource.RLIM_INFINITY)])


def get_memory_budget(cache_size: float | None) -> int:
    """Return the bytes for kernel values: `cache_size` megabytes, or a quarter of the process's share of memory.

    The default follows limits, not free memory, so that it is the same on every run.
    """
    if cache_size is not None:
        return int(cache_size * MEGABYTE)
    return min(get_memory_limit() * _count_assigned_cpus() // _count_all_cpus() // 4, _MAX_DEFAULT_BUDGET)


def check_memory(
    required_bytes: float, subject: str, get_remedy: Callable[[float], str], *, usable_fraction: float = 1.0
) -> None:
    """Raise ValueError if `subject` needs more than `usable_fraction` of the memory limit.

    `get_remedy` receives the usable bytes, and returns the last sentence of the message.
    """
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    usable_bytes = usable_fraction * get_memory_limit()
    if required_bytes > usable_bytes:
        cause = (
            f"{subject} needs about {required_bytes / MEGABYTE:,.0f} MB, and this process may use "
            f"{usable_bytes / MEGABYTE:,.0f} MB."
        )
        raise ValueError(prefix_message(cause, get_remedy(usable_bytes)))


def get_data_memory() -> int:
    """Return the bytes available for table data."""
    limit = get_memory_limit()
    return max(limit - _INTERPRETER_BYTES, limit // 4)


def describe_memory_shortage(required_bytes: float) -> str:
    """Return the predicate of a sentence whose subject needs `required_bytes`."""
    return (
        f"needs about {required_bytes / MEGABYTE:,.0f} MB, and this process may use "
        f"{get_data_memory() / MEGABYTE:,.0f} MB"
    )


def check_data_memory(required_bytes: float, subject: str, advice: str) -> None:
    """Raise ValueError if `subject` needs more than `get_data_memory()`. `advice` may be a `Message`."""
    usable_fraction = get_data_memory() / get_memory_limit()
    check_memory(required_bytes, subject, lambda _: advice, usable_fraction=usable_fraction)
