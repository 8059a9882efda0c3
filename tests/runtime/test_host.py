import psutil
import pytest

from freetoken.runtime.host import available_host_memory, default_num_threads


def test_a_containers_limit_bounds_the_memory(tmp_path):
    (tmp_path / "memory.max").write_text("1000")
    (tmp_path / "memory.current").write_text("700")
    (tmp_path / "memory.stat").write_text("anon 500\nactive_file 50\ninactive_file 100\n")
    assert available_host_memory(tmp_path) == 1000 - 700 + 50 + 100

    (tmp_path / "memory.max").write_text("max")
    assert available_host_memory(tmp_path) > 10**6


@pytest.mark.parametrize(("quota", "threads"), [("max", 8), ("50000", 1), ("350000", 3), ("9900000", 8)])
def test_a_containers_quota_bounds_the_threads(tmp_path, monkeypatch, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    assert default_num_threads(tmp_path) == threads
