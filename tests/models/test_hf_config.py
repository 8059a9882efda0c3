import codecs
import json
import subprocess
import sys

import pytest

from freetoken.errors import NeedsTransformers, StartupError
from freetoken.models.hf_config import read_hf_config
from freetoken.models.loading import ModelSource


def write_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_defaults_and_old_spellings_are_resolved_to_plain_json(tmp_path):
    old_keys = {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float16"}
    config = read_hf_config(write_config(tmp_path, model_type="mistral", **old_keys))
    assert config["sliding_window"] == 4096
    assert config["dtype"] == "float16"
    assert config["rope_parameters"].items() >= {"rope_type": "linear", "rope_theta": 77.0, "factor": 2.0}.items()
    assert json.loads(json.dumps(config)) == config


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_a_config_saved_on_windows_is_read(tiny, tmp_path, mark, encoding):
    text = (tiny / "config.json").read_text().replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(mark + text.encode(encoding))
    assert read_hf_config(tmp_path) == read_hf_config(tiny)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "has no model_type"),
        ({"model_type": "unheard_of"}, "does not know the model_type 'unheard_of'"),
        ({"model_type": "llama", "vocab_size": "many"}, "vocab_size.*many"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "linear"}}, "Missing required keys.*factor"),
    ],
)
def test_a_bad_config_is_refused_in_one_line(tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        read_hf_config(write_config(tmp_path, **config))
    assert str(tmp_path / "config.json") in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_code_that_comes_with_a_checkpoint_is_not_run(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    auto_map = {"AutoConfig": "own.Config"}

    source = ModelSource(write_config(tmp_path, model_type="llama", auto_map=auto_map))
    assert source.config.hidden_size == 4096  # the default of transformers' own class
    with pytest.raises(NeedsTransformers, match="its own code"):
        ModelSource(write_config(tmp_path, model_type="own", auto_map=auto_map))
    assert not marker.exists()


def test_one_process_reads_the_config_without_torch_and_another_loads_without_transformers(tiny):
    reader = f"""
import json, pathlib, sys
sys.modules["torch"] = None
from freetoken.models.hf_config import read_hf_config
assert "transformers" not in sys.modules
print(json.dumps(read_hf_config(pathlib.Path({str(tiny)!r}))))
"""
    loader = f"""
import json, sys
from freetoken.kernels.cpu import CpuKernels
from freetoken.models.loading import ModelSource
ModelSource({str(tiny)!r}, hf_config=json.load(sys.stdin)).load(CpuKernels(1), 16)
print("transformers" in sys.modules)
"""
    config_json = subprocess.check_output([sys.executable, "-c", reader], text=True)
    assert json.loads(config_json) == read_hf_config(tiny)
    assert subprocess.check_output([sys.executable, "-c", loader], input=config_json, text=True) == "False\n"
