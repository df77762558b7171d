"""One request while it runs."""

from petalgate_worker.engine.output_collector import RequestOutputCollector
from petalgate_worker.engine.request import Request, ResumeState
from petalgate_worker.engine.sequence import Sequence
from petalgate_worker.engine.structured.grammar import Grammar
from petalgate_worker.tokenization.tokenizer import Tokenizer


class Generation(RequestOutputCollector):
    """Owns a request's sequences, `n` for each prompt. Iterate over it, on the event loop, for their deltas."""

    def __init__(self, request: Request, tokenizer: Tokenizer, grammar: Grammar | None) -> None:
        super().__init__(request)
        count = len(request.prompts) * request.n
        self.sequences = [Sequence(self, index, tokenizer, grammar) for index in range(count)]
        for sequence in self.sequences:
            sequence.restore_progress(request.resume[sequence.index] if request.resume else ResumeState())

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)
