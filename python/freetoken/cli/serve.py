"""`freetoken serve`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from freetoken.cli.failure import one_line_failures
from freetoken.settings import (
    CPU_ROWS,
    DEFAULT_MODEL,
    GPU_ROWS,
    MAX_DRAFT_TOKENS,
    MAX_ROWS,
    MAX_THREADS,
    DrafterName,
    DtypeName,
    EngineSettings,
    KernelsName,
    QuantizationName,
    ReasoningName,
    ServerSettings,
    ToolCallsName,
)

_DEFAULTS = EngineSettings()
_SERVER = ServerSettings()


def _seconds(purpose: str, least: float = 1) -> Any:
    return Option(min=least, max=10**6, help=f"Seconds {purpose}.")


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
    host: Annotated[str, Option(help="The address to listen on.")] = _SERVER.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = _SERVER.port,
    api_key: Annotated[str | None, Option(help="Demand this of clients. FREETOKEN_API_KEY keeps it out of ps.")] = None,
    allowed_origins: Annotated[str, Option(help="Web pages that may call, with commas between, or *.")] = "",
    allowed_hosts: Annotated[str, Option(help="Further names of a keyless loopback server, likewise.")] = "",
    device: Annotated[str, Option(help="auto, cpu, or a torch device such as cuda:1.")] = _DEFAULTS.device,
    kernels: Annotated[KernelsName, Option(help="torch is slow, for a device on which ours fail.")] = _DEFAULTS.kernels,
    dtype: Annotated[DtypeName, Option(help="Of weights and the KV cache; auto is the model's.")] = _DEFAULTS.dtype,
    quantization: Annotated[QuantizationName | None, Option(help="Of the weights, done at load.")] = None,
    threads: Annotated[
        int | None, Option(min=1, max=MAX_THREADS, show_default="physical cores", help="CPU threads.")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(min=2, show_default="the model's", help="Tokens in a prompt and its reply together.")
    ] = None,
    max_num_seqs: Annotated[int, Option(min=1, help="Requests that run at once.")] = _DEFAULTS.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None,
        Option(min=1, max=MAX_ROWS, show_default=f"{CPU_ROWS}, or {GPU_ROWS} on a GPU", help="Tokens in one step."),
    ] = None,
    gpu_memory_utilization: Annotated[
        float, Option(help="The share of a GPU's memory to use; the KV cache takes what the weights leave.")
    ] = _DEFAULTS.gpu_memory_utilization,
    kv_cache_tokens: Annotated[
        int | None, Option(min=2, show_default="from the context and free memory", help="The KV cache's size.")
    ] = None,
    drafter: Annotated[
        DrafterName, Option(help="auto adds self to lookup, or model if one is given.")
    ] = _DEFAULTS.drafter,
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
    tokenizer_workers: Annotated[int, Option(min=1, max=64, help="Processes.")] = _DEFAULTS.tokenizer_workers,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait; more get a 429.")] = _SERVER.max_queue,
    queue_timeout: Annotated[float, _seconds("that a request may wait")] = _DEFAULTS.queue_timeout,
    client_timeout: Annotated[float, _seconds("to send a request, or to pause reading")] = _SERVER.client_timeout,
    stall_timeout: Annotated[float, _seconds("that a process may do nothing")] = _SERVER.stall_timeout,
    drain_timeout: Annotated[float, _seconds("for open requests after SIGTERM", 0)] = _SERVER.drain_timeout,
) -> None:
    """Serve a model to OpenAI and Anthropic clients."""
    from freetoken.runtime.launch import launch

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
        tokenizer_workers=tokenizer_workers,
        queue_timeout=queue_timeout,
        watermark=str(watermark) if watermark else None,
    )
    server = ServerSettings(
        host=host,
        port=port,
        served_model_name=served_model_name,
        api_key=api_key,
        allowed_origins=_listed(allowed_origins),
        allowed_hosts=_listed(allowed_hosts),
        max_queue=max_queue,
        client_timeout=client_timeout,
        stall_timeout=stall_timeout,
        drain_timeout=drain_timeout,
    )
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise typer.BadParameter("it must not be empty, or begin or end with a space", param_hint="--api-key")
    if any(origin != "*" and "://" not in origin for origin in server.allowed_origins):
        raise typer.BadParameter("each must be like https://example.com, or *", param_hint="--allowed-origins")
    if problem := settings.problem():
        raise typer.BadParameter(problem[1], param_hint=f"--{problem[0].replace('_', '-')}")
    with one_line_failures(status=1, log_in_background=True):
        raise typer.Exit(launch(settings, server))


def _listed(names: str) -> tuple[str, ...]:
    """A JSON list, as vLLM takes, reads the same."""
    return tuple(name.rstrip("/") for name in re.findall(r'[^\s,"]+', names.strip().lower().strip("[]")))
