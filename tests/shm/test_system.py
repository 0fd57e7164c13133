import ast
import os
import re

import pytest

from shm import system
from tests.helpers import ROOT, run_python


@pytest.mark.linux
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


@pytest.mark.linux
@pytest.mark.parametrize(
    ("membership", "folder", "names", "prefix"),
    [
        ("0::/job/step", "job", ["max", "current"], ""),
        ("4:memory:/job/step", "memory/job", ["limit_in_bytes", "usage_in_bytes"], "total_"),
    ],
)
def test_free_memory_respects_limits(tmp_path, membership, folder, names, prefix):
    (tmp_path / "self").write_text(membership)
    (group := tmp_path / folder).mkdir(parents=True)
    stat = f"anon 500\n{prefix}inactive_file 150\n{prefix}active_file 50\nshmem 100\n"
    for name, text in zip([*names, "stat"], ["1000\n", "800\n", stat], strict=True):
        (group / f"memory.{name}").write_text(text)
    assert system.free_memory(tmp_path, tmp_path / "self") == 400
    (group / f"memory.{names[0]}").write_text("max\n")
    assert system.free_memory(tmp_path, tmp_path / "self") > 1 << 20


def public_names(module):
    tree = ast.parse((ROOT / "shm" / "system" / f"{module}.py").read_text())
    targets = (target for node in tree.body for target in getattr(node, "targets", ()))
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    names |= {node.id for target in targets for node in ast.walk(target) if type(node) is ast.Name}
    return {name for name in names - {"libc"} if not name.startswith("_")}


def test_each_linux_call_has_a_twin_and_none_is_made_elsewhere():
    assert public_names("linux") == public_names("portable")
    calls = "/proc/[s{t]|O_TMPFILE|memfd|fallocate|MADV_REMOVE|F_SETSIG|MSG_CMSG|affinity\\(|mremap"
    files = (file for package in ("shm", "dataloader") for file in (ROOT / package).rglob("*.py"))
    assert [file.name for file in files if re.search(calls, file.read_text())] == ["linux.py"]


@pytest.mark.parametrize("package", ["shm", "dataloader"])
def test_windows_is_told_to_use_wsl(package):
    script = f"import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import {package}"
    assert run_python("-c", script, check=False).stderr.endswith("run it under WSL.\n")
