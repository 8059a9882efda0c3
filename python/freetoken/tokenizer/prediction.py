"""The usage counts of Predicted Outputs: how many tokens of a client's `prediction` appear in the reply."""

from collections.abc import Sequence

import numpy as np


class PredictionCounter:
    """Tracks the longest common subsequence of the prediction and the reply.

    The count depends on those two alone, and not on what was drafted. It uses the bit-vector form of the usual dynamic
    programme (Crochemore et al., 2001): the table's last row is an integer with one bit for each token of the
    prediction, and a bit is clear where the row's value goes up by one.
    """

    def __init__(self, prediction_ids: Sequence[int], num_predicted: int) -> None:
        """`num_predicted` is the prediction's whole length. `prediction_ids` may have been cut to the context's."""
        self.num_predicted = num_predicted
        self._prediction_ids = np.array(prediction_ids)
        self._all_bits = (1 << len(prediction_ids)) - 1
        self._row = self._all_bits

    @property
    def num_accepted(self) -> int:
        return len(self._prediction_ids) - self._row.bit_count()

    def add(self, token_id: int) -> None:
        """Take the reply's next token."""
        packed = np.packbits(self._prediction_ids == token_id, bitorder="little")
        positions = int.from_bytes(packed.tobytes(), "little")  # bit i is set if the prediction has the token at i
        matches = self._row & positions
        self._row = ((self._row + matches) | (self._row - matches)) & self._all_bits
