"""Check the GPU back end with no network: tests, exactness, speed on a random 8B Llama, and the real server."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[2]
TESTS = ("model_kernels", "attention", "sampling", "engine", "check")
# For an H100 or H200, by the names of the `steps` stage's figures.
GOALS: dict[str, Callable[[float], bool]] = {
    "decode_share_of_copy_rate": lambda share: share >= 0.8,
    "cost_of_8_rows": lambda cost: cost <= 1.1,
    "prefill_share_of_cublas": lambda share: share >= 0.7,
}


class Stages:
    """Each runs in a process of its own, so that it has the card's memory to itself and cannot take the rest down."""

    def __init__(self, folder: Path, out: Path, seconds: float, tiny: bool) -> None:
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        versions = {name: version(name) for name in ("torch", "triton", "transformers")}
        self.results: dict[str, Any] = {}
        self._about = {"card": card, "tiny": tiny, "python": sys.version.split()[0], **versions}
        self._folder, self._out = folder, out
        self._deadline, self._tests_deadline = (time.monotonic() + share * seconds for share in (1, 0.4))
        path = [str(ROOT / "python"), str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]
        self._env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TRITON_INTERPRET": "0" if card else "1"}

    def test(self, name: str, *options: str) -> None:
        file = f"tests/kernels/cuda/test_{name}.py"
        self._run(
            file,
            self._tests_deadline,
            "pytest",
            file,
            "-qm",
            "gpu",
            "--tb=short",
            "--confcutdir=tests/kernels/cuda",
            *options,
        )

    def measure(self, name: str) -> None:
        size = "tiny" if self._about["tiny"] else "full"
        self._run(name, self._deadline, "benchmark.gpu.stages", name, str(self._folder), size)
        with contextlib.suppress(FileNotFoundError):
            self.results[name] |= json.loads((self._folder / f"{name}.result").read_text())
        self.write()

    def write(self) -> None:
        steps = self.results.get("steps", {})
        goals = {name: met(steps[name]) for name, met in GOALS.items() if name in steps and not self._about["tiny"]}
        self._out.write_text(
            json.dumps(self._about | {"stages": self.results.copy(), "goals_met": goals}, indent=2) + "\n"
        )

    def _run(self, name: str, deadline: float, *module: str) -> None:
        start, command = time.monotonic(), [sys.executable, "-m", *module]
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(
                command, cwd=ROOT, env=self._env, stdout=log, stderr=log, start_new_session=True
            ) as process:
                try:
                    process.wait(max(0, deadline - start))
                except subprocess.TimeoutExpired:
                    print("out of time", file=log, flush=True)
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output, passed, seconds = log.read(), process.returncode == 0, round(time.monotonic() - start, 1)
        self.results[name] = {"passed": passed, "seconds": seconds} | ({} if passed else {"output": output[-20000:]})
        print(
            f"{name}: {'passed' if passed else 'FAILED'} in {seconds} s", *[output] * (not passed), sep="\n", flush=True
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="rewritten after each stage")
    parser.add_argument("--tiny", action="store_true", help="one test and a toy model; needs no card")
    parser.add_argument("--seconds", type=float, default=460, help="stages that have not ended by then fail")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device; --tiny runs without one")

    with tempfile.TemporaryDirectory() as folder:
        stages = Stages(Path(folder), args.out, args.seconds, args.tiny)
        stages.write()
        with ThreadPoolExecutor(len(TESTS)) as pool:  # they spend their time compiling
            tests = [("model_kernels", "-k", "refine_top_logits")] if args.tiny else [(name,) for name in TESTS]
            testing = pool.map(lambda test: stages.test(*test), tests)
            stages.measure("checkpoint")
            list(testing)
        for name in ("exactness", "steps", "transformers", "server"):
            stages.measure(name)
    print(args.out.read_text())
    return 0 if all(stage["passed"] for stage in stages.results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
