"""GET /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from freetoken.message import StatsMsg, Usage
from freetoken.protocol.usage import total_usage

_WAITS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_PACES_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self, model: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.stats = StatsMsg()  # the scheduler's latest
        self._model = model
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, namespace="freetoken", registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, about, namespace="freetoken", unit="seconds", buckets=buckets, registry=registry)

        self._responses = counter("http_responses", "By status.", "status")
        self._requests = counter("requests", "For generation: completed, cut_off or failed.", "outcome")
        self._prompt = counter("prompt_tokens", "As in the usage of completed requests.")
        self._cached = counter("cached_tokens", "The part of those that came from the prefix cache.")
        self._generated = counter("generated_tokens", "As in the usage of completed requests.")
        self._cut_off = counter("cut_off_tokens", "Generated for requests that were then cut off.")
        self._queue = histogram("queue_time", "From a request's arrival to its first step.", _WAITS_S)
        self._first = histogram("time_to_first_token", "From a request's arrival.", _WAITS_S)
        self._pace = histogram("time_per_token", "A reply's mean, after its first token.", _PACES_S)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_response(self, status: int) -> None:
        self._responses.labels(str(status)).inc()

    def count_request(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def count_completed(self, choices: list[Usage], n: int, arrived_at: float) -> None:
        total = total_usage(choices, n)
        self._prompt.inc(total["prompt_tokens"])
        self._cached.inc(total["prompt_tokens_details"]["cached_tokens"])
        self._generated.inc(total["completion_tokens"])
        self._queue.observe(min(usage.started_at for usage in choices) - arrived_at)
        self._first.observe(min(usage.first_token_at for usage in choices) - arrived_at)
        for usage in choices:
            if usage.completion_tokens > 1:
                self._pace.observe((usage.last_token_at - usage.first_token_at) / (usage.completion_tokens - 1))

    def count_cut_off(self, usage: Usage) -> None:
        self._cut_off.inc(usage.completion_tokens)

    def collect(self) -> Iterator[Metric]:
        stats, totals = self.stats, self.stats.totals
        for name, about, value in [  # in the spelling that Kubernetes' inference gateways read
            ("num_requests_running", "Choices that hold a seat.", stats.running),
            ("num_requests_waiting", "Choices in the queue.", stats.waiting),
            ("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.", stats.kv_usage),
        ]:
            gauge = GaugeMetricFamily(f"vllm:{name}", about, labels=["model_name"])
            gauge.add_metric([self._model], value)
            yield gauge
        for name, about, value in [
            ("prefilled_tokens", "Of prompts, computed so far.", totals.prefilled),
            ("committed_tokens", "Generated so far, whether or not a client will see them.", totals.committed),
            ("drafted_tokens", "Verified.", totals.drafted),
            ("accepted_tokens", "Of those.", totals.accepted),
            ("preemptions", "Of a choice, for want of KV pages.", totals.preemptions),
            ("drafter_failures", "Steps that went on without drafts after an exception.", totals.drafter_failures),
        ]:
            yield CounterMetricFamily(f"freetoken_{name}", about, value)
        for label, table in [("position", totals.by_position), ("drafter", totals.by_drafter)]:
            for column, name in enumerate(("drafted", "accepted")):
                family = CounterMetricFamily(f"freetoken_{name}_by_{label}", f"Tokens {name}.", labels=[label])
                for key, counts in table.items():
                    family.add_metric([key], counts[column])
                yield family
