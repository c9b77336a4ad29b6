import pytest

from stanchion_shared.process.machine import available_cores, available_memory_bytes
from tests.shared.process.described_hosts import describe_host, write_files

V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/memory.current": "1",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "700",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limits_count(tmp_path, files):
    write_files(tmp_path, files)
    assert (available_memory_bytes(tmp_path), available_cores(tmp_path)) == (500, 1)


def test_without_control_groups_the_machine_counts(tmp_path):
    assert available_memory_bytes(tmp_path) > 1 << 20


def test_only_the_memory_of_a_cpusets_nodes_counts(tmp_path):
    sizes = {"MemTotal": 90, "MemFree": 1, "Active(anon)": 50, "Active(file)": 2, "SReclaimable": 4}
    meminfo = "\n".join(f"Node 1 {name}:   {size} kB" for name, size in sizes.items())
    write_files(tmp_path, {"sys/devices/system/node/node1/meminfo": meminfo})
    describe_host(tmp_path, [2, 2])
    assert available_memory_bytes(tmp_path) > 1 << 20
    describe_host(tmp_path, [2, 2], mems_allowed="1")
    assert available_memory_bytes(tmp_path) == 7 * 1024
