"""Loading a checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from freetoken.chat.capabilities import TemplateCapabilities, detect_capabilities
from freetoken.errors import StartupError, loading_error
from freetoken.settings import EngineSettings
from freetoken.tokenizer.template_files import find_processor_template, read_template_file

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer_and_template(settings: EngineSettings) -> tuple["PreTrainedTokenizerBase", TemplateCapabilities]:
    """Load the served model's tokenizer, apply the settings that concern it, and probe its chat template."""
    tokenizer = load_tokenizer(settings.model, settings.trust_remote_code)
    if settings.chat_template:
        load_chat_template(tokenizer, Path(settings.chat_template))
    else:
        tokenizer.chat_template = find_processor_template(Path(settings.model)) or tokenizer.chat_template
    if settings.draft_model:
        check_draft_vocabulary(tokenizer, settings.draft_model)
    return tokenizer, detect_capabilities(tokenizer, settings.reasoning_parser, settings.tool_call_parser)


def load_tokenizer(folder: str, trust_remote_code: bool = False) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer  # not at the top: the tokenizer process must first hide torch from it

    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # its type depends on which file is missing or damaged
        raise loading_error(f"the tokenizer in {folder}", error) from error
    if not tokenizer.encode("a", add_special_tokens=False):  # without its files, a tokenizer may load as an empty one
        raise StartupError(f"the tokenizer in {folder} has no vocabulary: is tokenizer.json missing?")
    return tokenizer


def load_chat_template(tokenizer: "PreTrainedTokenizerBase", path: Path) -> None:
    """Replace the tokenizer's chat template with the one in a file, and check that it can render a message."""
    tokenizer.chat_template = read_template_file(path)
    try:
        prompt = str(tokenizer.apply_chat_template([{"role": "user", "content": "Hi!"}], tokenize=False))
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error}"
    except Exception as error:  # a template can raise any exception
        problem = str(error)
    else:
        if "Hi!" in prompt:
            return
        problem = "it leaves out the user's message"
    one_line = " ".join(problem.split())
    raise StartupError(f"--chat-template {path} does not work: {one_line}")


def check_draft_vocabulary(tokenizer: "PreTrainedTokenizerBase", draft_folder: str) -> None:
    """Every id must mean the same to both models. Ids that only pad a model's vocabulary are in neither tokenizer."""
    target_tokens = _tokens_by_id(tokenizer)
    draft_tokens = _tokens_by_id(load_tokenizer(draft_folder))
    all_ids = target_tokens.keys() | draft_tokens.keys()
    differing_ids = [token_id for token_id in all_ids if target_tokens.get(token_id) != draft_tokens.get(token_id)]
    if not differing_ids:
        return
    first_id = min(differing_ids)
    in_target = repr(target_tokens[first_id]) if first_id in target_tokens else "missing"
    in_draft = repr(draft_tokens[first_id]) if first_id in draft_tokens else "missing"
    raise StartupError(
        f"--draft-model has another vocabulary: {len(differing_ids)} ids differ, "
        f"and the first, {first_id}, is {in_target} in the model but {in_draft} in the draft model"
    )


def _tokens_by_id(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    return {token_id: token for token, token_id in tokenizer.get_vocab().items()}
