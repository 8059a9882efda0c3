"""One request's part in a step."""

from torch import Tensor

from freetoken.engine.model_runner import Span
from freetoken.sampling.batch import Line
from freetoken.scheduler.request import Request


class Work:
    def __init__(self, request: Request, budget: int) -> None:
        self.request = request
        self.draft: list[int] = []
        self.drafters: list[str] = []  # for each token of that
        self.logits: list[Tensor] = []  # for each span, once the model has run
        # Sampling needs the last row of every sequence in one step. Until it can happen, those rows are kept back.
        self.samples = sum(sequence.pending for sequence in request.sequences) <= budget and request.can_sample()
        self.rows: list[int] = []  # of known tokens, for each sequence
        for sequence in request.sequences:
            self.rows.append(min(sequence.pending - (not self.samples), budget - sum(self.rows)))
        start, unscored = request.sequence.computed, request.unscored
        self.scored = len(range(max(start, unscored.start), min(start + self.rows[0], unscored.stop)))

    @property
    def decodes(self) -> bool:
        """Whether all that it computes is the last token of a reply already begun."""
        return self.samples and bool(self.request.reply) and max(self.rows) == 1

    def spans(self) -> list[Span]:
        """The logits asked for are `scored` rows of the prompt, and then the rows to sample from."""
        return [
            Span(
                sequence.tokens[sequence.computed : sequence.computed + rows] + self.draft,
                sequence.computed,
                sequence.pages,
                (self.scored if sequence is self.request.sequence else 0) + self.samples + len(self.draft),
            )
            for sequence, rows in zip(self.request.sequences, self.rows, strict=True)
            if rows
        ]

    def line(self) -> Line:
        if not self.samples:
            return Line()
        return self.request.line(self.draft, [self.logits[0][self.scored :], *self.logits[1:]])
