"""Every kernel compiles for Ampere and Hopper. That needs no card."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from freetoken.kernels import cuda

CONSUMER_SHARED_BYTES = 99 * 1024


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, pytestconfig):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}

    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.support.compile", str(architecture)]
        return architecture, json.loads(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath))

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(compile_for, (80, 90)))


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_and_fits_a_consumer_card(compiled, architecture):
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = {name for name in re.findall(r"@triton\.jit.*\ndef (\w+)", source) if f" {name}[" in source}
    kernels = compiled[architecture]
    assert {kernel["name"] for kernel in kernels} == launched
    assert all(kernel["binary_bytes"] for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > CONSUMER_SHARED_BYTES] == []
    on_tensor_cores = {kernel["name"] for kernel in kernels if kernel["bfloat16_tensor_cores"]}
    assert on_tensor_cores == {"_multiply", "_multiply_experts", "_attend"}
