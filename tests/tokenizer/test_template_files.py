"""Finding the chat template among a model's files, and reading the one that --chat-template names."""

import json

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from freetoken.errors import StartupError
from freetoken.runtime.hub import find_model
from freetoken.settings import EngineSettings
from freetoken.tokenizer.load import load_tokenizer_and_template


def source(label):
    return label + ": {{ messages[0].content }}"


def write_template(path, label):
    if path.suffix == ".jinja":
        path.write_text(source(label))
    else:
        config = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(config | {"chat_template": source(label)}))


def served_template(folder, **settings):
    tokenizer, _ = load_tokenizer_and_template(EngineSettings(model=str(folder), **settings))
    return tokenizer.get_chat_template()


@pytest.fixture
def folder(byte_fallback, tmp_path):
    byte_fallback.save_pretrained(tmp_path)
    return tmp_path


def test_chat_template_json_is_used_when_it_is_the_only_template(folder):
    write_template(folder / "chat_template.json", "json")
    (folder / "processor_config.json").write_text('{"patch_size": 14}')
    assert served_template(folder) == source("json")


def test_each_file_takes_precedence_over_the_one_before(folder):
    for name in ("tokenizer_config.json", "chat_template.jinja", "chat_template.json", "processor_config.json"):
        write_template(folder / name, name)
        assert served_template(folder) == source(name)


@pytest.mark.parametrize(
    ("name", "template", "encoding"),
    [
        ("own.json", source("own"), "utf-16"),
        ("no_suffix", source("own"), "utf-8"),
        ("own.json", [{"name": "default", "template": source("own")}], "utf-8-sig"),
    ],
)
def test_the_flag_takes_a_json_file_and_replaces_a_damaged_template(folder, name, template, encoding):
    (folder / "chat_template.json").write_text("{")
    (folder / name).write_text(json.dumps({"chat_template": template}), encoding)
    assert served_template(folder, chat_template=str(folder / name)) == source("own")


@pytest.mark.parametrize(("text", "cause"), [("{}", "has no chat_template"), ('{"chat_template": 1}', "Expected")])
def test_a_json_file_without_a_template_is_refused(folder, text, cause):
    (folder / "own.json").write_text(text)
    with pytest.raises(StartupError, match=cause):
        served_template(folder, chat_template=str(folder / "own.json"))


def test_a_damaged_chat_template_json_is_refused_by_name(folder):
    (folder / "chat_template.json").write_text('{"chat_template": "cut sh')
    with pytest.raises(StartupError, match=r"cannot read .*chat_template\.json"):
        served_template(folder)


def test_a_download_has_every_template_file_and_no_other_subfolder(monkeypatch, tmp_path):
    templates = {"chat_template.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
    downloaded = set()

    def snapshot_download(model, revision, **patterns):
        downloaded.update(filter_repo_objects([*templates, "original/a.json", "adapter/a.json"], **patterns))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "model_info", lambda model, revision: huggingface_hub.ModelInfo(id=model))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    find_model("some/model", weights=False)
    assert downloaded == templates
