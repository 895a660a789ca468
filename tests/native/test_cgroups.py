"""Limits in made-up control groups, laid out as Slurm, systemd and containers do."""

import pytest

from kungfu.native.cgroups import cpu_quota, memory_limit

NEW = "30 1 0:1 {root} {at} rw shared:4 - cgroup2 cgroup2 rw"
OLD = (
    "31 1 0:2 {root} {at}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 1 0:3 {root} {at}/memory rw - cgroup cgroup rw,memory"
)
NEW_LIMITS = {"cpu.max": "150000 100000", "memory.max": "4096"}
NO_LIMITS = {"cpu.max": "max 100000", "memory.max": "max"}
OLD_CPU = {"cpu.cfs_quota_us": "150000", "cpu.cfs_period_us": "100000"}
OLD_MEMORY = {"memory.limit_in_bytes": "4096"}


@pytest.mark.parametrize(
    ("mounts", "root", "groups", "files"),
    [
        (NEW, "/", "0::/", {"": NEW_LIMITS}),
        (NEW, "/", "0::/../other", {"": NEW_LIMITS}),
        (NEW, "/", "0::/job/step", {"job": NEW_LIMITS, "job/step": NO_LIMITS}),
        (
            NEW,
            "/",
            "0::/a/b:c",
            {"a": {"cpu.max": "9 1", "memory.max": "9999"}, "a/b:c": NEW_LIMITS},
        ),
        (NEW, "/pod", "0::/pod/job", {"job": NEW_LIMITS, "other": {"memory.max": "1"}}),
        (OLD, "/pod", "2:cpu,cpuacct:/pod\n1:memory:/pod", {"cpu": OLD_CPU, "memory": OLD_MEMORY}),
        (
            OLD,
            "/",
            "3:cpuset:/x\n2:cpu,cpuacct:/a/b\n1:memory:/c\n0::/",
            {"cpu": OLD_CPU | {"cpu.cfs_quota_us": "-1"}, "cpu/a": OLD_CPU, "memory/c": OLD_MEMORY},
        ),
    ],
)
def test_the_tightest_limit_above_the_process_counts(tmp_path, mounts, root, groups, files):
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, at=rf"{tmp_path}/c\040g") + "\n")
    for folder, limits in files.items():
        (path := tmp_path / "c g" / folder).mkdir(parents=True, exist_ok=True)
        for name, text in limits.items():
            (path / name).write_text(text + "\n")
    assert (cpu_quota(str(tmp_path)).cpus, memory_limit(str(tmp_path))) == (1.5, 4096)


def test_without_control_groups_only_the_machine_limits(tmp_path):
    assert cpu_quota(str(tmp_path)) is None and memory_limit(str(tmp_path)) >= memory_limit()
