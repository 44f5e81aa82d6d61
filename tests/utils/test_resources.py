import pytest

from gramfit.utils import resources


def test_control_group_limits_include_parents(tmp_path):
    for name, text in {
        "a/b/memory.max": "max",
        "a/memory.max": "1000",
        "memory/c/memory.limit_in_bytes": "2000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text("4:memory:/c\n3:cpu:/a\n0::/a/b\n")
    assert resources.read_cgroup_limits(tmp_path / "cgroup", tmp_path) == [2000, 1000]


@pytest.mark.parametrize(
    ("assigned_cpus", "n_jobs", "expected"), [("", None, 8), ("", -2, 7), ("2", None, 2), ("2", 5, 5)]
)
def test_thread_count_follows_n_jobs_and_assigned_cpus(monkeypatch, assigned_cpus, n_jobs, expected):
    monkeypatch.setattr(resources, "_count_all_cpus", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", assigned_cpus)
    assert resources.resolve_n_jobs(n_jobs) == expected


def test_default_budget_is_a_quarter_of_the_memory_fraction_of_a_worker(monkeypatch):
    monkeypatch.setattr(resources, "_count_all_cpus", lambda: 8)
    monkeypatch.setattr(resources, "_get_physical_limit", lambda: 2**30)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert resources.get_memory_budget(None) == 2**27
    assert resources.get_memory_budget(3) == 3 * 2**20
