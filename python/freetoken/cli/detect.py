"""`freetoken detect`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from freetoken.cli.failure import exit_on_error
from freetoken.errors import StartupError
from freetoken.runtime.files import decode_text, read_text
from freetoken.settings import DEFAULT_MODEL

_SIGNIFICANCE_LEVEL = 0.01


def detect(
    watermark: Annotated[Path, Option(metavar="FILE", help="The file that the server was given.")],
    textfile: Annotated[Path | None, Argument(help="The text to test.", show_default="standard input")] = None,
    model: Annotated[str, Option(help="The model whose tokenizer to use.")] = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
) -> None:
    """Score a text for a SynthID watermark."""
    from freetoken.runtime.hub import find_model
    from freetoken.sampling import detection
    from freetoken.sampling.synthid import Watermark
    from freetoken.tokenizer.load import load_tokenizer

    with exit_on_error(exit_code=1):
        synthid = Watermark.load(watermark)
        text = read_text(textfile) if textfile else decode_text(sys.stdin.buffer.read(), "standard input")
        tokenizer = load_tokenizer(str(find_model(model, revision, weights=False)))
        token_ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        result = detection.detect(synthid, token_ids)
        if not result.scored:
            raise StartupError(f"the text is too short to score: it needs {synthid.config.ngram_len} tokens or more")

    verdict = "watermarked" if result.p_value < _SIGNIFICANCE_LEVEL else "not detected"
    print(f"tokens scored  {result.scored}")
    print(f"score          {result.score:.4f}  (mean g-value; about 0.5 without the watermark)")
    print(f"p-value        {result.p_value:.3g}  ({verdict} at p < {_SIGNIFICANCE_LEVEL})")
