import os

import pytest

from shm import system


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("2:cpu,cpuacct:/gone", {"cpu,cpuacct/cpu.cfs_quota_us": "100000\n"}, 1),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_usable_cpus_respects_quotas(tmp_path, membership, files, quota):
    others = {"self": membership, "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
    for name, text in (files | others).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    expected = quota or len(os.sched_getaffinity(0))
    assert system.usable_cpus(tmp_path, tmp_path / "self") == expected
