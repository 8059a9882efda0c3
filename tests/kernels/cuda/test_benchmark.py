import json
import subprocess
import sys

NUM_STAGES = 7  # one test file and six measurements
SPEEDS = {"one_stream", "one_stream_sampled", "few_streams", "many_streams", "most_streams", "long_prompt"}


def run_tiny_benchmark(pytestconfig, report_path, *flags):
    command = [sys.executable, "-m", "benchmark.gpu", "--tiny", "--out", report_path, *flags]
    process = subprocess.run(command, cwd=pytestconfig.rootpath)
    return process.returncode, json.loads(report_path.read_text())


def test_every_stage_passes_in_tiny_mode(pytestconfig, tmp_path):
    exit_status, report = run_tiny_benchmark(pytestconfig, tmp_path / "gpu.json")
    stages = report["stages"]
    assert exit_status == 0
    assert len(stages) == NUM_STAGES
    predicted = stages["exactness"]["predicted"]
    assert 0 < predicted["accepted"] < predicted["drafted"]
    assert stages["steps"]["step_ms_by_rows"].keys() == {"1", "8"}
    assert all(stages["formats"][name]["us_by_rows"].keys() == {"1", "8"} for name in ("plain", "Q4_K", "FP8"))

    serving = stages["serving"]
    for server in ("drafts_off", "no_flags", "wrong_drafts"):
        for name in SPEEDS:
            figures = serving[server][name]
            assert figures["total_tok_s"] > 0 and figures["decode_tok_s"] > 0
            assert figures["accepted"] <= figures["drafted"]
    assert "drafter none" in serving["drafts_off"]["start_up"]["log"][-1]
    assert serving["no_flags"]["fixed_drafts"]["accepted"] > 0
    wrong = serving["wrong_drafts"]["fixed_drafts"]
    assert wrong["accepted"] <= 1 < wrong["drafted"]  # one may be right by chance

    unmeasured = {name for name, goal in report["goals"].items() if goal["value"] is None}
    assert unmeasured == (set() if report["gpu"] else {"GPU idle share at 256 streams"})
    assert all(goal["met"] is None for goal in report["goals"].values())  # a toy model settles nothing


def test_the_gpu_tests_and_the_stages_load_without_the_extension(pytestconfig):
    """The GPU check runs from a source tree, in which nothing has been compiled."""
    script = (
        "import sys; sys.modules['freetoken.kernels._native'] = None; import pytest; "
        "status = pytest.main(sys.argv[1:]); import benchmark.gpu.stages; sys.exit(status)"
    )
    arguments = ["tests/kernels/cuda", "-qq", "-m", "gpu", "--collect-only", "--confcutdir=tests/kernels/cuda"]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=pytestconfig.rootpath, check=True)


def test_stages_that_time_out_fail_and_are_reported(pytestconfig, tmp_path):
    exit_status, report = run_tiny_benchmark(pytestconfig, tmp_path / "gpu.json", "--seconds", "0")
    stages = report["stages"]
    assert exit_status == 1
    assert len(stages) == NUM_STAGES
    for stage in stages.values():
        assert not stage["passed"]
        assert stage["output"] == "out of time\n"
