"""`freetoken serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from freetoken.cli.failure import one_line_failures
from freetoken.settings import MAX_DRAFT_TOKENS, DrafterName, DtypeName, EngineSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULTS = EngineSettings(model=DEFAULT_MODEL)


def serve(
    model_argument: Annotated[
        str | None, Argument(metavar="MODEL", help="A hub id or a local folder.", show_default=DEFAULT_MODEL)
    ] = None,
    model: Annotated[str, Option(help="The same as MODEL, which wins.", show_default=False)] = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    served_model_name: Annotated[str | None, Option(help="Answer to this model name, and to no other.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    device: Annotated[str, Option(help="auto, cpu, or a torch device such as cuda:1.")] = _DEFAULTS.device,
    dtype: Annotated[DtypeName, Option(help="Of weights and the KV cache; auto is the model's.")] = _DEFAULTS.dtype,
    threads: Annotated[int | None, Option(min=1, max=1024, show_default="physical cores", help="CPU threads.")] = None,
    max_model_len: Annotated[
        int | None, Option(min=2, show_default="the model's", help="Tokens in a prompt and its reply together.")
    ] = None,
    max_num_seqs: Annotated[int, Option(min=1, help="Requests that run at once.")] = _DEFAULTS.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int, Option(min=1, max=65536, help="Tokens in one step, drafts included.")
    ] = _DEFAULTS.max_num_batched_tokens,
    kv_cache_tokens: Annotated[
        int | None, Option(min=2, show_default="from the context and free memory", help="The KV cache's size.")
    ] = None,
    drafter: Annotated[DrafterName, Option(help="auto drafts wherever that is exact.")] = _DEFAULTS.drafter,
    draft_tokens: Annotated[
        int | None, Option(min=1, max=MAX_DRAFT_TOKENS, show_default="planned each step", help="A fixed draft length.")
    ] = None,
    watermark: Annotated[Path | None, Option(metavar="FILE", help="Mark every reply with SynthID.")] = None,
) -> None:
    """Serve a model to OpenAI clients."""
    from freetoken.launch import launch

    if draft_tokens and drafter == "none":
        raise typer.BadParameter("it needs a drafter, but --drafter is none", param_hint="--draft-tokens")
    settings = EngineSettings(
        model=model_argument or model,
        revision=revision,
        device=device,
        dtype=dtype,
        threads=threads,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_tokens=kv_cache_tokens,
        drafter=drafter,
        draft_tokens=draft_tokens,
        watermark=str(watermark) if watermark else None,
    )
    with one_line_failures(status=1):
        raise typer.Exit(launch(settings, host, port, served_model_name))
