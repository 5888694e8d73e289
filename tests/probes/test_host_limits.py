"""The kernel's files, laid out as a container or a batch job sees them."""

import pytest

from observatory.probes.cgroup import CgroupProbe
from observatory.probes.host import HostProbe

MIB = 1 << 20


def v2(limit, used, cache=0):
    stat = f"anon {used}\ninactive_file {cache // 2}\nactive_file {cache // 2}\nshmem 0\n"
    return {"memory.max": limit, "memory.current": used + cache, "memory.stat": stat}


def v1(limit, used, cache=0):
    stat = f"total_rss {used}\ntotal_inactive_file {cache}\ntotal_active_file 0\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used + cache, "memory.stat": stat}


@pytest.fixture
def read(tmp_path):
    def lay_out(membership, kind, groups, root="/"):
        point = tmp_path / "sys fs"
        for group, files in groups.items():
            (point / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (point / group / name).write_text(f"{content}\n".replace("\n\n", "\n"))
        escaped = str(point).replace(" ", r"\040")
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(f"30 25 0:26 {root} {escaped} rw - {kind}\n")
        memory = HostProbe(cgroups=CgroupProbe(tmp_path)).read()
        return memory.source, memory.used // MIB, memory.limit // MIB

    return lay_out


def test_v2_leaves_the_page_cache_out(read):
    groups = {"": v2(512 * MIB, 100 * MIB, cache=400 * MIB)}
    assert read("0::/\n", "cgroup2 cgroup2 rw", groups) == ("cgroup", 100, 512)


def test_v1_in_a_container_that_sees_its_own_group_at_the_mount_point(read):
    groups = {"": v1(512 * MIB, 100 * MIB, cache=400 * MIB)}
    membership = "5:cpu:/docker/a\n4:memory:/docker/a\n"
    assert read(membership, "cgroup cgroup rw,memory", groups, root="/docker/a") == ("cgroup", 100, 512)


def test_the_limit_of_a_job_counts_for_its_unlimited_task(read):
    groups = {"job": v2(256 * MIB, 200 * MIB), "job/task": v2("max", 50 * MIB)}
    assert read("0::/job/task\n", "cgroup2 cgroup2 rw", groups) == ("cgroup", 200, 256)


@pytest.mark.parametrize("groups", [{"": v1(9223372036854771712, MIB)}, {"": {"memory.limit_in_bytes": "junk"}}])
def test_without_a_usable_limit_it_is_the_ram(read, groups):
    assert read("4:memory:/\n", "cgroup cgroup rw,memory", groups)[0] == "ram"


@pytest.mark.parametrize(
    ("name", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "4", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 2),
        ("SLURM_STEP_TASKS_PER_NODE", "8(x2),4", 8),
        ("LOCAL_WORLD_SIZE", "0", 1),
        ("LOCAL_WORLD_SIZE", "auto", 1),
        ("WORLD_SIZE", "4", 1),
    ],
)
def test_the_ranks_of_a_node_share_its_room(read, tmp_path, monkeypatch, name, value, ranks):
    monkeypatch.setenv(name, value)
    assert read("0::/\n", "cgroup2 cgroup2 rw", {"": v2(164 * MIB, 100 * MIB)}) == ("cgroup", 100, 164)
    assert HostProbe(cgroups=CgroupProbe(tmp_path)).room() == 64 * MIB // ranks


def test_a_limit_of_one_process_is_not_shared(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert HostProbe(HostProbe().private_bytes() + 32 * MIB).room() == pytest.approx(32 * MIB, rel=0.1)
