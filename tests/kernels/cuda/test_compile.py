"""Every kernel compiles for Ampere (sm_80) and Hopper (sm_90). That needs no GPU."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from freetoken.kernels import cuda

ARCHITECTURES = (80, 90)
CONSUMER_GPU_SHARED_MEMORY_BYTES = 99 * 1024

pytestmark = pytest.mark.parametrize("architecture", ARCHITECTURES)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, pytestconfig):
    """The kernel variants of each architecture. Subprocesses compile them, as this process may be interpreting."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}

    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.support.compile", str(architecture)]
        return json.loads(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath))

    with ThreadPoolExecutor() as pool:
        return dict(zip(ARCHITECTURES, pool.map(compile_for, ARCHITECTURES), strict=True))


def kernels_in_source():
    """The `@triton.jit` functions that are launched with a grid. The others are helpers that kernels call."""
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    jit_functions = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in jit_functions if f" {name}[" in source}


def test_every_kernel_compiles(compiled, architecture):
    variants = compiled[architecture]
    assert {variant["name"] for variant in variants} == kernels_in_source()
    assert all(variant["binary_bytes"] for variant in variants)


def test_every_kernel_fits_a_consumer_gpus_shared_memory(compiled, architecture):
    variants = compiled[architecture]
    assert [variant for variant in variants if variant["shared_bytes"] > CONSUMER_GPU_SHARED_MEMORY_BYTES] == []


def test_matmuls_and_attention_use_tensor_cores(compiled, architecture):
    names = {variant["name"] for variant in compiled[architecture] if variant["bfloat16_tensor_cores"]}
    assert names == {"_matmul_kernel", "_moe_matmul_kernel", "_attention_kernel"}


def test_no_sum_over_the_vocabulary_is_specialized_on_a_rows_alignment(compiled, architecture):
    """An aligned variant would sum in another order. The interpreter cannot show that, so count the variants."""
    names = [variant["name"] for variant in compiled[architecture]]
    assert names.count("_log_softmax_kernel") == 1
    assert names.count("_truncate_kernel") == 1
