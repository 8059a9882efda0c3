import json
import subprocess
import sys


def check(pytestconfig, out, *flags):
    command = [sys.executable, "-m", "benchmark.gpu", "--tiny", "--out", out, *flags]
    return subprocess.run(command, cwd=pytestconfig.rootpath).returncode, json.loads(out.read_text())["stages"]


def test_the_gpu_check_runs_whole_in_its_tiny_mode(pytestconfig, tmp_path):
    status, stages = check(pytestconfig, tmp_path / "gpu.json")
    assert (status, len(stages)) == (0, 6)
    assert 0 < stages["exactness"]["predicted"]["accepted"] < stages["exactness"]["predicted"]["drafted"]
    assert stages["steps"]["step_ms_by_rows"].keys() == {"1", "8"}
    assert stages["server"]["timings"]["predicted_n"] == 6


def test_stages_that_run_out_of_time_fail_and_are_reported(pytestconfig, tmp_path):
    status, stages = check(pytestconfig, tmp_path / "gpu.json", "--seconds", "0")
    assert status == 1
    assert [(stage["passed"], stage["output"]) for stage in stages.values()] == [(False, "out of time\n")] * 6
