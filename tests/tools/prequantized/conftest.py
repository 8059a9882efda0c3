import pytest
import torch

from tests.support.models import save_tiny_byte_model

_SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "initializer_range": 0.05}


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return save_tiny_byte_model(tmp_path_factory.mktemp("dense"), num_hidden_layers=1, **_SIZES)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    experts = {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return save_tiny_byte_model(tmp_path_factory.mktemp("moe"), num_hidden_layers=1, **_SIZES | experts)


@pytest.fixture(scope="session")
def calibration_ids():
    return torch.randint(256, (4, 128), generator=torch.Generator().manual_seed(0))
