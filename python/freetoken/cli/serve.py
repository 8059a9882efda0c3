"""`freetoken serve`."""

import logging
from typing import Annotated

import typer
from typer import Argument, Option

from freetoken.errors import StartupError
from freetoken.settings import MAX_DRAFT_TOKENS, DrafterName, DtypeName, EngineSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULTS = EngineSettings(folder="")


def serve(
    model_argument: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A hub id or a local folder.", show_default=DEFAULT_MODEL)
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
) -> None:
    """Serve a model to OpenAI clients."""
    from freetoken.hub import find_model
    from freetoken.launch import bind, launch
    from freetoken.logs import configure_logging

    configure_logging()
    model = model_argument or model
    try:
        with bind(host, port) as listener:  # first, so that a port in use is known before a long download
            settings = EngineSettings(
                folder=str(find_model(model, revision)),
                device=device,
                dtype=dtype,
                threads=threads,
                max_model_len=max_model_len,
                max_num_seqs=max_num_seqs,
                max_num_batched_tokens=max_num_batched_tokens,
                kv_cache_tokens=kv_cache_tokens,
                drafter=drafter,
                draft_tokens=draft_tokens,
            )
            status = launch(settings, listener, served_model_name or model, any_model_name=not served_model_name)
    except StartupError as error:
        logging.getLogger(__name__).error("%s", error)
        status = 1
    raise typer.Exit(status)
