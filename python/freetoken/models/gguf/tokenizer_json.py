"""Rebuilds, in memory, the tokenizer.json that a GGUF file was converted from.

Both `tokenizers` and llguidance read that format, so prompts and grammars agree on every token.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from gguf import TokenType

from freetoken.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from freetoken.models.gguf.vocabulary import GgufVocabulary

Json: TypeAlias = dict[str, Any]

_SPACE = "▁"  # SentencePiece's spelling
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_UNESCAPE_SPACES = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# The file does not say which tokens swallow the whitespace after them. In Phi-3 all added tokens do, except these.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


class _Pipeline(NamedTuple):
    """What differs between the kinds of tokenizer."""

    tokens: list[str]
    bpe: Json  # the merges and options
    normalizers: list[Json]
    pre_tokenizers: list[Json]
    decoder: Json
    add_bos: bool


def build_tokenizer_json(vocabulary: GgufVocabulary) -> str:
    pipeline = _choose_pipeline(vocabulary)
    token_ids = {token: token_id for token_id, token in enumerate(pipeline.tokens) if token}
    if not token_ids:
        raise vocabulary.error("it has no tokens")
    if len(token_ids) != len(pipeline.tokens) - pipeline.tokens.count(""):
        raise vocabulary.error("it lists a token twice")
    normalizers, pre_tokenizers = pipeline.normalizers, pipeline.pre_tokenizers
    tokenizer = {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, pipeline.tokens),
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "post_processor": _post_processor(vocabulary, pipeline.add_bos),
        "decoder": pipeline.decoder,
        "model": {"type": "BPE", "vocab": token_ids, **pipeline.bpe},
    }
    return msgspec.json.encode(tokenizer).decode()


def _choose_pipeline(vocabulary: GgufVocabulary) -> _Pipeline:
    for option in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        if vocabulary.get(option, bool):
            raise vocabulary.error(f"tokenizer.ggml.{option} is not supported")
    if vocabulary.kind == "gemma4" or (vocabulary.kind == "gpt2" and vocabulary.get("pre", str) == "gemma4"):
        return _gemma4(vocabulary)
    if vocabulary.kind == "gpt2":
        return _byte_level(vocabulary)
    if vocabulary.kind == "llama":
        return _sentencepiece(vocabulary)
    raise vocabulary.error(f"its kind, {vocabulary.kind!r}, is not supported: only gpt2, llama and gemma4 are")


def _byte_level(vocabulary: GgufVocabulary) -> _Pipeline:
    name = vocabulary.get("pre", str, "default")
    if name in ("", "default"):
        raise vocabulary.error("it names no pre-tokenizer, as in files from before May 2024: get a newer conversion")
    if name not in PRE_TOKENIZERS:
        raise vocabulary.error(f"the pre-tokenizer {name!r} is unknown: use the model's safetensors")
    rules = PRE_TOKENIZERS[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    return _Pipeline(
        tokens=vocabulary.tokens,
        bpe={"merges": _listed_merges(vocabulary), "ignore_merges": rules.ignore_merges},
        normalizers=[{"type": "NFC"}] if vocabulary.get("normalizer.nfc", bool, rules.nfc) else [],
        pre_tokenizers=[*splits, _BYTE_LEVEL],
        decoder=_BYTE_LEVEL,
        add_bos=vocabulary.get("add_bos_token", bool, rules.add_bos),
    )


def _gemma4(vocabulary: GgufVocabulary) -> _Pipeline:
    """SentencePiece's spelling, with listed merges. The model needs its BOS, although early files say otherwise."""
    return _byte_fallback(vocabulary, _listed_merges(vocabulary), add_bos=True)


def _sentencepiece(vocabulary: GgufVocabulary) -> _Pipeline:
    add_bos = vocabulary.get("add_bos_token", bool, True)
    pipeline = _byte_fallback(vocabulary, _merges_from_scores(vocabulary), add_bos)
    scheme = vocabulary.get("metaspace.prepend_scheme", Literal["always", "first", "never"])
    if scheme == "never" or not vocabulary.get("add_space_prefix", bool, True):
        return pipeline

    strip_prefix = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoder = {"type": "Sequence", "decoders": [*pipeline.decoder["decoders"], strip_prefix]}
    # Added tokens keep the file's spelling, because a normalized one would be given the prefix too.
    pipeline = pipeline._replace(tokens=vocabulary.tokens, decoder=decoder)
    if scheme is None:  # SentencePiece's own rule: a space goes before each text between added tokens
        return pipeline._replace(normalizers=[{"type": "Prepend", "prepend": _SPACE}, _ESCAPE_SPACES])
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return pipeline._replace(normalizers=[], pre_tokenizers=[metaspace])


def _byte_fallback(vocabulary: GgufVocabulary, merges: list[str], add_bos: bool) -> _Pipeline:
    """A whole text is merged at once, and a character without a token is spelled in bytes."""
    # The converter unescapes user-defined tokens, such as Gemma 3's runs of spaces.
    tokens = [
        token.replace(" ", _SPACE) if token_type == TokenType.USER_DEFINED else token
        for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    unknown = vocabulary.control_token("unknown")
    return _Pipeline(
        tokens=tokens,
        bpe={"merges": merges, "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
        normalizers=[_ESCAPE_SPACES],
        pre_tokenizers=[],
        decoder={"type": "Sequence", "decoders": [_UNESCAPE_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        add_bos=add_bos,
    )


def _listed_merges(vocabulary: GgufVocabulary) -> list[str]:
    """Each is two tokens with a space between them."""
    merges: list[str] | None = vocabulary.get("merges", list[str])
    if merges is None:
        raise vocabulary.error("it has no merges")
    return merges


def _merges_from_scores(vocabulary: GgufVocabulary) -> list[str]:
    """SentencePiece joins the neighbours that make the token with the best score, so each cut of a token is a merge."""
    scores: list[float] = vocabulary.get("scores", list[float], [])
    if len(scores) != len(vocabulary.tokens):
        raise vocabulary.error(f"it has {len(vocabulary.tokens)} tokens, but scores for {len(scores)}")
    score_of = {
        token: score
        for token, score, token_type in zip(vocabulary.tokens, scores, vocabulary.types, strict=True)
        if token_type == TokenType.NORMAL and " " not in token  # no text has a space once it is escaped
    }

    # Runs of spaces share the worst score, and a tie goes to the leftmost pair, so a run grows as long as it can:
    # the longest must come first. Other ties stay in the order of their ids, which is the order of the true scores
    # in a file that was converted without them.
    def rank(token: str) -> tuple[float, float]:
        return -score_of[token], 0 if token.strip(_SPACE) else len(score_of) - len(token)

    merges = []
    for token in sorted(score_of, key=rank):
        for cut in range(len(token) - 1, 0, -1):
            if token[:cut] in score_of and token[cut:] in score_of:
                merges.append(f"{token[:cut]} {token[cut:]}")
    return merges


def _added_tokens(vocabulary: GgufVocabulary, tokens: list[str]) -> list[Json]:
    """These are matched in a text before it is cut into words. Only the special ones are left out of replies."""
    is_phi3 = vocabulary.kind == "llama" and vocabulary.model.metadata.get("general.architecture") == "phi3"
    return [
        {
            "id": token_id,
            "content": token,
            "special": token_type != TokenType.USER_DEFINED,
            "normalized": token != vocabulary.tokens[token_id],  # its spaces are escaped, so the text's must be
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi3 and token not in _PHI3_UNSTRIPPED,
        }
        for token_id, (token, token_type) in enumerate(zip(tokens, vocabulary.types, strict=True))
        if token_type in _ADDED_TYPES and token
    ]


def _post_processor(vocabulary: GgufVocabulary, add_bos: bool) -> Json:
    """Puts the BOS before a text, and the EOS after it, if the file asks for them."""
    special_tokens: Json = {}

    def special_token(role: str) -> Json:
        token_id = vocabulary.id_of(role)
        if token_id is None:
            raise vocabulary.error(f"every text needs the {role.upper()} token, but it names none")
        special_tokens[role] = {"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]}
        return {"SpecialToken": {"id": role, "type_id": 0}}

    before = [special_token("bos")] if add_bos else []
    after = [special_token("eos")] if vocabulary.get("add_eos_token", bool) else []
    first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special_tokens}
