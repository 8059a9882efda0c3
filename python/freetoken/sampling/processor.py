"""What a logits processor is."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

# (a row of logits, the reply so far) -> a new row. It changes neither, and must be a function of those two:
# then it makes no difference how many tokens a step yields, and there is never anything to roll back.
Processor: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]
