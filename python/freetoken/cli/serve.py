"""`freetoken serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from freetoken.cli.failure import one_line_failures
from freetoken.settings import (
    CPU_ROWS,
    GPU_ROWS,
    MAX_DRAFT_TOKENS,
    DrafterName,
    DtypeName,
    EngineSettings,
    KernelsName,
    QuantizationName,
    ReasoningName,
    ToolCallsName,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULTS = EngineSettings(model=DEFAULT_MODEL)


def serve(
    model_argument: Annotated[
        str | None, Argument(metavar="MODEL", help="A hub id or a local folder.", show_default=DEFAULT_MODEL)
    ] = None,
    model: Annotated[str, Option(help="The same as MODEL, which wins.", show_default=False)] = DEFAULT_MODEL,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    served_model_name: Annotated[str | None, Option(help="Answer to this model name, and to no other.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    device: Annotated[str, Option(help="auto, cpu, or a torch device such as cuda:1.")] = _DEFAULTS.device,
    kernels: Annotated[KernelsName, Option(help="torch is slow, for a device on which ours fail.")] = _DEFAULTS.kernels,
    dtype: Annotated[DtypeName, Option(help="Of weights and the KV cache; auto is the model's.")] = _DEFAULTS.dtype,
    quantization: Annotated[QuantizationName | None, Option(help="Of the weights, done at load.")] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, show_default="physical cores", help="CPU threads.")] = None,
    max_model_len: Annotated[
        int | None, Option(min=2, show_default="the model's", help="Tokens in a prompt and its reply together.")
    ] = None,
    max_num_seqs: Annotated[int, Option(min=1, help="Requests that run at once.")] = _DEFAULTS.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None,
        Option(min=1, max=65536, show_default=f"{CPU_ROWS}, or {GPU_ROWS} on a GPU", help="Tokens in one step."),
    ] = None,
    gpu_memory_utilization: Annotated[
        float, Option(help="The share of a GPU's memory to use; the KV cache takes what the weights leave.")
    ] = _DEFAULTS.gpu_memory_utilization,
    kv_cache_tokens: Annotated[
        int | None, Option(min=2, show_default="from the context and free memory", help="The KV cache's size.")
    ] = None,
    drafter: Annotated[DrafterName, Option(help="auto is lookup, plus model or else self.")] = _DEFAULTS.drafter,
    draft_model: Annotated[str | None, Option(help="A smaller model with the same vocabulary.")] = None,
    draft_tokens: Annotated[
        int | None, Option(min=1, max=MAX_DRAFT_TOKENS, show_default="planned each step", help="A fixed draft length.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", show_default="the model's", help="A Jinja chat template.")
    ] = None,
    reasoning_parser: Annotated[ReasoningName, Option(help="How thinking is marked; auto asks the template.")] = "auto",
    tool_call_parser: Annotated[ToolCallsName, Option(help="How calls are written; auto asks the template.")] = "auto",
    watermark: Annotated[Path | None, Option(metavar="FILE", help="Mark every reply with SynthID.")] = None,
) -> None:
    """Serve a model to OpenAI and Anthropic clients."""
    from freetoken.launch import launch

    settings = EngineSettings(
        model=model_argument or model,
        revision=revision,
        trust_remote_code=trust_remote_code,
        device=device,
        kernels=kernels,
        dtype=dtype,
        quantization=quantization,
        threads=threads,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        gpu_memory_utilization=gpu_memory_utilization,
        kv_cache_tokens=kv_cache_tokens,
        drafter=drafter,
        draft_model=draft_model,
        draft_tokens=draft_tokens,
        chat_template=str(chat_template) if chat_template else None,
        reasoning_parser=reasoning_parser,
        tool_call_parser=tool_call_parser,
        watermark=str(watermark) if watermark else None,
    )
    if not 0 < gpu_memory_utilization <= 1:
        raise typer.BadParameter("it must be above 0 and at most 1", param_hint="--gpu-memory-utilization")
    _check_drafting(settings)
    with one_line_failures(status=1):
        raise typer.Exit(launch(settings, host, port, served_model_name))


def _check_drafting(settings: EngineSettings) -> None:
    drafter = settings.drafter
    if settings.draft_tokens and drafter == "none":
        raise typer.BadParameter("it needs a drafter, but --drafter is none", param_hint="--draft-tokens")
    if settings.draft_model and drafter not in ("auto", "model"):
        raise typer.BadParameter(f"--drafter {drafter} would not use it", param_hint="--draft-model")
    if drafter == "model" and not settings.draft_model:
        raise typer.BadParameter("model needs --draft-model", param_hint="--drafter")
    if drafter == "self" and settings.quantization == "int4":
        raise typer.BadParameter("self drafts at 4 bits, which is no faster than an int4 model", param_hint="--drafter")
