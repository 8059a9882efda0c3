"""A checkpoint's tokenizer."""

from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from freetoken.chat.capabilities import Dialect, find_dialect
from freetoken.errors import StartupError, explain_loading
from freetoken.runtime.files import read_text
from freetoken.settings import EngineSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_for(settings: EngineSettings) -> tuple["PreTrainedTokenizerBase", Dialect]:
    tokenizer = load_tokenizer(settings.model, settings.trust_remote_code)
    if settings.chat_template:
        use_chat_template(tokenizer, Path(settings.chat_template))
    if settings.draft_model:
        check_draft_vocabulary(tokenizer, settings.draft_model)
    return tokenizer, find_dialect(tokenizer, settings.reasoning_parser, settings.tool_call_parser)


def load_tokenizer(folder: str, trust_remote_code: bool = False) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the kind depends on which file is missing or damaged
        raise explain_loading(f"the tokenizer in {folder}", error) from error
    if not tokenizer.encode("a", add_special_tokens=False):  # without its files, a tokenizer may load as an empty one
        raise StartupError(f"the tokenizer in {folder} has no vocabulary: is tokenizer.json missing?")
    return tokenizer


def use_chat_template(tokenizer: "PreTrainedTokenizerBase", path: Path) -> None:
    tokenizer.chat_template = read_text(path)
    try:
        if "Hi!" in str(tokenizer.apply_chat_template([{"role": "user", "content": "Hi!"}], tokenize=False)):
            return
        problem = "it leaves out the user's message"
    except Exception as error:  # a template may fail in any way
        problem = f"line {error.lineno}: {error}" if isinstance(error, TemplateSyntaxError) else str(error)
    raise StartupError(f"--chat-template {path} does not work: {' '.join(problem.split())}")


def check_draft_vocabulary(tokenizer: "PreTrainedTokenizerBase", draft_folder: str) -> None:
    """Every id must mean the same to both models. Ids that only pad a model's vocabulary are in neither tokenizer."""
    ours, theirs = (
        {i: piece for piece, i in each.get_vocab().items()} for each in (tokenizer, load_tokenizer(draft_folder))
    )
    if differing := [i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)]:
        first = min(differing)
        target, draft = (repr(each[first]) if first in each else "missing" for each in (ours, theirs))
        raise StartupError(
            f"--draft-model has another vocabulary: {len(differing)} ids differ, "
            f"and the first, {first}, is {target} in the model but {draft} in the draft model"
        )
