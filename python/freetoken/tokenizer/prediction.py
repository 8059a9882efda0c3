"""How much of a client's prediction appeared in the reply."""

from collections.abc import Sequence

import numpy as np


class Overlap:
    """The longest common subsequence of the two. It depends on them alone, and not on what was drafted."""

    def __init__(self, prediction: Sequence[int], predicted: int) -> None:
        """`prediction` is the start of `predicted` tokens."""
        self.predicted = predicted
        self._prediction = np.array(prediction)
        # A row of the usual table, as one bit for each column: clear where the row steps up (Crochemore et al., 2001).
        self._row = self._all = (1 << len(prediction)) - 1

    @property
    def length(self) -> int:
        return len(self._prediction) - self._row.bit_count()

    def add(self, token: int) -> None:
        places = int.from_bytes(np.packbits(self._prediction == token, bitorder="little").tobytes(), "little")
        matches = self._row & places
        self._row = ((self._row + matches) | (self._row - matches)) & self._all
