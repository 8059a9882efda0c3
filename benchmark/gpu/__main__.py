"""Check the GPU back end with no network: its tests, and exactness and speed on a random 8B Llama, over HTTP too."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmark.gpu.goals import check_goals, print_goals

ROOT = Path(__file__).parents[2]
TEST_FOLDER = "tests/kernels/cuda"
TESTS_TIME_FRACTION = 0.4  # of --seconds, so that a test that hangs leaves time for the measurements
NUM_TEST_SHARDS = {"test_weight_formats.py": 8}  # processes for a file that compiles hundreds of kernels
MAX_OUTPUT_CHARS = 20000  # of a failed stage's output, in the report


def gpu_test_runs() -> Iterator[list[str]]:
    """The name of each file that has tests marked `gpu`, with the options for each process that runs a share of it."""
    for path in sorted((ROOT / TEST_FOLDER).glob("test_*.py")):
        if re.search(r"pytest\.mark\.gpu\b", path.read_text()):
            num_shards = NUM_TEST_SHARDS.get(path.name, 1)
            for shard in range(num_shards):
                yield [path.name, f"--shard={shard}/{num_shards}"] if num_shards > 1 else [path.name]


class StageRunner:
    """Runs each stage in a subprocess, which frees its GPU memory on exit and cannot crash the later stages."""

    def __init__(self, model_folder: Path, report_path: Path, seconds: float, tiny: bool) -> None:
        self.results: dict[str, dict[str, Any]] = {}
        self._model_folder = model_folder
        self._report_path = report_path
        self._tiny = tiny
        self._gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else None

        start = time.monotonic()
        self._deadline = start + seconds
        self._tests_deadline = start + TESTS_TIME_FRACTION * seconds

        python_path = [str(ROOT / "python"), str(ROOT)]
        if os.getenv("PYTHONPATH"):
            python_path.append(os.environ["PYTHONPATH"])
        self._env = os.environ | {
            "PYTHONPATH": os.pathsep.join(python_path),
            "TRITON_INTERPRET": "0" if self._gpu_name else "1",
        }

    def run_tests(self, file_name: str, *pytest_options: str) -> None:
        path = f"{TEST_FOLDER}/{file_name}"
        # --confcutdir leaves out the parent conftest, which needs the C++ extension.
        arguments = ["pytest", path, "-q", "-m", "gpu", "--tb=short", f"--confcutdir={TEST_FOLDER}", *pytest_options]
        self._run_module(" ".join([path, *pytest_options]), arguments, self._tests_deadline)

    def run_stage(self, name: str) -> None:
        size = "tiny" if self._tiny else "full"
        self._run_module(name, ["benchmark.gpu.stages", name, str(self._model_folder), size], self._deadline)
        figures_path = self._model_folder / f"{name}.result"
        if figures_path.exists():
            self.results[name] |= json.loads(figures_path.read_text())
        self.write_report()

    def write_report(self) -> None:
        stages = self.results.copy()  # the tests' threads may be adding to it
        report = {
            "gpu": self._gpu_name,
            "tiny": self._tiny,
            "python": sys.version.split()[0],
            **{package: version(package) for package in ("torch", "triton", "transformers")},
            "stages": stages,
            "goals": check_goals(stages, judge=not self._tiny),
        }
        self._report_path.write_text(json.dumps(report, indent=2) + "\n")

    def _run_module(self, name: str, arguments: list[str], deadline: float) -> None:
        start = time.monotonic()
        command = [sys.executable, "-m", *arguments]
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(
                command, cwd=ROOT, env=self._env, stdout=log, stderr=log, start_new_session=True
            ) as process:
                try:
                    process.wait(max(0, deadline - start))
                except subprocess.TimeoutExpired:
                    print("out of time", file=log, flush=True)
                finally:
                    # The whole process group, since a stage may have started a server.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output = log.read()

        seconds = round(time.monotonic() - start, 1)
        if process.returncode == 0:
            self.results[name] = {"passed": True, "seconds": seconds}
            print(f"{name}: passed in {seconds} s", flush=True)
        else:
            self.results[name] = {"passed": False, "seconds": seconds, "output": output[-MAX_OUTPUT_CHARS:]}
            print(f"{name}: FAILED in {seconds} s\n{output}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="the report, rewritten after each stage")
    parser.add_argument("--tiny", action="store_true", help="one test and a toy model; needs no GPU")
    parser.add_argument("--seconds", type=float, default=540, help="stages that have not ended by then fail")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --tiny runs without one")

    with tempfile.TemporaryDirectory() as model_folder:
        runner = StageRunner(Path(model_folder), args.out, args.seconds, args.tiny)
        runner.write_report()
        # The tests spend their time compiling on the CPU, so they overlap each other and the writing of the checkpoint.
        test_runs = list(gpu_test_runs())
        with ThreadPoolExecutor(len(test_runs)) as pool:
            if args.tiny:
                tests = [
                    pool.submit(runner.run_tests, "test_model_kernels.py", "-k", "refine_top_logits", "--shard=1/2")
                ]
            else:
                tests = [pool.submit(runner.run_tests, *arguments) for arguments in test_runs]
            runner.run_stage("checkpoint")
            for test in tests:
                test.result()
        # No goal needs the last two, so they are the stages to lose if time runs out.
        for name in ("exactness", "steps", "serving", "formats", "transformers"):
            runner.run_stage(name)
    report = args.out.read_text()
    print(report)
    print_goals(json.loads(report)["goals"])
    return 0 if all(result["passed"] for result in runner.results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
