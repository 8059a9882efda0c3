"""Sampling the rows of a forward pass: lazily on a CPU, and in one batched call on a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from freetoken.kernels.interface import Kernels, RowToSample, SampledToken


class RequestRows(NamedTuple):
    """One request's rows. Reading a row runs its processors, as if the draft tokens before it had been accepted."""

    rows: Iterable[RowToSample] = ()
    sequential: bool = False  # a row cannot be read until the token before it is committed, as with a grammar


class _PreparedRows(NamedTuple):
    rows: list[RowToSample]
    error: Exception | None  # raised by the row after those


def sample_batch(kernels: Kernels, requests: Sequence[RequestRows]) -> list[Iterator[SampledToken]]:
    """An iterator of sampled tokens for each request.

    On a synchronous device a row is sampled when it is read, so rows after a rejected draft token cost nothing.

    On an asynchronous device each read would be a wait, so every row is sampled up front in one call, except those of
    sequential requests. Processors are pure functions, so rows that are sampled and never read leave no trace.
    """
    if not kernels.asynchronous:
        return [_sample_lazily(kernels, request.rows) for request in requests]

    prepared = [_prepare(() if request.sequential else request.rows) for request in requests]
    sampled = iter(kernels.sample([row for each in prepared for row in each.rows]))
    iterators = []
    for request, (rows, error) in zip(requests, prepared, strict=True):
        if request.sequential:
            iterators.append(_sample_lazily(kernels, request.rows))
        else:
            iterators.append(_yield_then_raise(list(islice(sampled, len(rows))), error))
    return iterators


def _sample_lazily(kernels: Kernels, rows: Iterable[RowToSample]) -> Iterator[SampledToken]:
    for row in rows:
        yield kernels.sample([row])[0]


def _prepare(rows: Iterable[RowToSample]) -> _PreparedRows:
    prepared = []
    try:
        for row in rows:
            prepared.append(row)
    except Exception as error:  # it fails this request alone, and only if verification reaches the row
        return _PreparedRows(prepared, error)
    return _PreparedRows(prepared, None)


def _yield_then_raise(tokens: list[SampledToken], error: Exception | None) -> Iterator[SampledToken]:
    yield from tokens
    if error:
        raise error
