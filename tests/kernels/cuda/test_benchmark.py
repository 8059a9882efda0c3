import json
import subprocess
import sys

NUM_STAGES = 6  # one test file and five measurements


def run_tiny_benchmark(pytestconfig, report_path, *flags):
    command = [sys.executable, "-m", "benchmark.gpu", "--tiny", "--out", report_path, *flags]
    process = subprocess.run(command, cwd=pytestconfig.rootpath)
    return process.returncode, json.loads(report_path.read_text())["stages"]


def test_every_stage_passes_in_tiny_mode(pytestconfig, tmp_path):
    exit_status, stages = run_tiny_benchmark(pytestconfig, tmp_path / "gpu.json")
    assert exit_status == 0
    assert len(stages) == NUM_STAGES
    predicted = stages["exactness"]["predicted"]
    assert 0 < predicted["accepted"] < predicted["drafted"]
    assert stages["steps"]["step_ms_by_rows"].keys() == {"1", "8"}
    assert stages["server"]["timings"]["predicted_n"] == 6


def test_stages_that_time_out_fail_and_are_reported(pytestconfig, tmp_path):
    exit_status, stages = run_tiny_benchmark(pytestconfig, tmp_path / "gpu.json", "--seconds", "0")
    assert exit_status == 1
    assert len(stages) == NUM_STAGES
    for stage in stages.values():
        assert not stage["passed"]
        assert stage["output"] == "out of time\n"
