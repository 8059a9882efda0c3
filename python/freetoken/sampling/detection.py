"""Telling whether a text carries a SynthID watermark."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from freetoken.sampling.synthid import Watermark


class Detection(NamedTuple):
    scored: int  # tokens that counted
    score: float  # their mean g-value: about 0.5 without the mark
    p_value: float  # the probability of a score this high without it


def detect(watermark: Watermark, ids: Sequence[int]) -> Detection:
    """Only the first token after each context counts: later ones went unmarked, and would not be independent."""
    if len(ids) < watermark.config.ngram_len:
        return Detection(0, 0.5, 1.0)
    ngrams = sliding_window_view(np.array(ids, np.int64), watermark.config.ngram_len)
    _, first_occurrences = np.unique(ngrams[:, :-1], axis=0, return_index=True)
    ngrams = ngrams[first_occurrences]
    g_values = watermark.g_values(ngrams[:, :-1], ngrams[:, -1])
    p_value = binomial_tail(int(g_values.sum()), g_values.size, float(watermark.table.mean()))
    return Detection(len(ngrams), float(g_values.mean()), p_value)


def binomial_tail(successes: int, trials: int, probability: float) -> float:
    """P(X >= successes) for a binomial X, summed in log space."""
    if probability in (0, 1):
        return float(successes <= probability * trials)
    log_factorial = np.concatenate([[0], np.log(np.arange(1, trials + 1)).cumsum()])
    counts = np.arange(successes, trials + 1)
    log_binomial = log_factorial[trials] - log_factorial[counts] - log_factorial[trials - counts]
    log_terms = log_binomial + counts * np.log(probability) + (trials - counts) * np.log1p(-probability)
    return min(1.0, float(np.exp(log_terms).sum()))
