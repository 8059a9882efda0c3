"""Prometheus metrics: those that the front end records, and the scheduler's own statistics."""

from collections.abc import Iterator
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from freetoken.message import StatsMsg, Usage
from freetoken.protocol.usage import total_usage

_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TIME_PER_TOKEN_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.scheduler_stats = StatsMsg()  # the latest that the scheduler sent
        self._model_name = model_name
        self._registry = CollectorRegistry()
        self._registry.register(self)  # each scrape then calls `collect`

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(name, help_text, labels, namespace="freetoken", registry=self._registry)

        def histogram(name: str, help_text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                name, help_text, namespace="freetoken", unit="seconds", buckets=buckets, registry=self._registry
            )

        self._http_responses = counter("http_responses", "HTTP responses, by status.", "status")
        self._requests = counter(
            "requests", "Generation requests, by outcome: completed, cut_off or failed.", "outcome"
        )
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of completed requests, as in their usage.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens of completed requests that hit the prefix cache.")
        self._generated_tokens = counter("generated_tokens", "Output tokens of completed requests, as in their usage.")
        self._cut_off_tokens = counter("cut_off_tokens", "Tokens generated for requests that were then cut off.")
        self._queue_time = histogram(
            "queue_time", "Time from a request's arrival to its first step.", _LATENCY_BUCKETS_S
        )
        self._time_to_first_token = histogram(
            "time_to_first_token", "Time from a request's arrival to its first token.", _LATENCY_BUCKETS_S
        )
        self._time_per_token = histogram(
            "time_per_token", "A reply's mean time per token after its first.", _TIME_PER_TOKEN_BUCKETS_S
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_http_response(self, status: int) -> None:
        self._http_responses.labels(str(status)).inc()

    def record_outcome(self, outcome: Literal["completed", "cut_off", "failed"]) -> None:
        self._requests.labels(outcome).inc()

    def record_completed_request(self, choices: list[Usage], n: int, arrival_time: float) -> None:
        total = total_usage(choices, n)
        self._prompt_tokens.inc(total["prompt_tokens"])
        self._cached_tokens.inc(total["prompt_tokens_details"]["cached_tokens"])
        self._generated_tokens.inc(total["completion_tokens"])
        self._queue_time.observe(min(usage.started_at for usage in choices) - arrival_time)
        self._time_to_first_token.observe(min(usage.first_token_at for usage in choices) - arrival_time)
        for usage in choices:
            if usage.completion_tokens > 1:
                decode_s = usage.last_token_at - usage.first_token_at
                self._time_per_token.observe(decode_s / (usage.completion_tokens - 1))

    def record_aborted_choice(self, usage: Usage) -> None:
        """Count the tokens of a choice whose request failed or was cancelled."""
        self._cut_off_tokens.inc(usage.completion_tokens)

    def collect(self) -> Iterator[Metric]:
        """Export the scheduler's statistics."""
        stats = self.scheduler_stats
        # The gauges have vLLM's names, because Kubernetes inference gateways route by those.
        yield self._gauge("vllm:num_requests_running", "Running requests; each choice counts as one.", stats.running)
        yield self._gauge("vllm:num_requests_waiting", "Waiting requests; each choice counts as one.", stats.waiting)
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", stats.kv_usage)

        totals = stats.totals
        for name, help_text, value in [
            ("prefilled_tokens", "Prompt tokens computed.", totals.prefilled),
            ("committed_tokens", "Tokens generated, whether or not a client will see them.", totals.committed),
            ("drafted_tokens", "Draft tokens verified.", totals.drafted),
            ("accepted_tokens", "Draft tokens accepted.", totals.accepted),
            ("preemptions", "Requests preempted for lack of KV pages.", totals.preemptions),
            ("drafter_failures", "Steps that went on without drafts after an exception.", totals.drafter_failures),
            ("step_seconds", "Time that the scheduler has spent in steps.", totals.step_seconds),
            ("gpu_busy_seconds", "Time that a GPU has spent on the work of those steps.", totals.gpu_busy_seconds),
        ]:
            yield CounterMetricFamily(f"freetoken_{name}", help_text, value)
        yield from _draft_counters("position", totals.by_position)
        yield from _draft_counters("drafter", totals.by_drafter)

    def _gauge(self, name: str, help_text: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, help_text, labels=["model_name"])
        gauge.add_metric([self._model_name], value)
        return gauge


def _draft_counters(label: str, counts: dict[str, list[int]]) -> list[Metric]:
    """`counts` maps each value of the label to [tokens drafted, tokens accepted]."""
    drafted = CounterMetricFamily(f"freetoken_drafted_by_{label}", "Tokens drafted.", labels=[label])
    accepted = CounterMetricFamily(f"freetoken_accepted_by_{label}", "Tokens accepted.", labels=[label])
    for label_value, (num_drafted, num_accepted) in counts.items():
        drafted.add_metric([label_value], num_drafted)
        accepted.add_metric([label_value], num_accepted)
    return [drafted, accepted]
