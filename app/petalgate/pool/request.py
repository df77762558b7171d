"""The one request that every route parses into, and the deltas that come back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2 import TokenScore

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class ChatPrompt:
    messages_json: str
    variables_json: str = ""
    continue_final_message: bool = False
    tools_as_text: bool = False
    own_markers: bool = False


@dataclass(frozen=True)
class FillInPrompt:
    prefix: str
    suffix: str


@dataclass(frozen=True)
class TextPair:
    """What a reranking model scores. The score comes as an embedding of one value."""

    query: str
    document: str


Prompt = str | ChatPrompt | FillInPrompt | TextPair | tuple[int, ...]


@dataclass(frozen=True)
class SamplingParams:
    """The fields of `Sampling` in `worker.proto`. None leaves the value to the model."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False


@dataclass(frozen=True)
class Constraint:
    """See the message of that name in `worker.proto`."""

    kind: Literal["json_schema", "regex", "grammar"]
    text: str
    trigger: str = ""
    after_reasoning: bool = False
    uncut: bool = False
    fallback_grammar: str = ""

    def message(self) -> pb.Constraint:
        fields = dict(vars(self))
        return pb.Constraint(**{fields.pop("kind"): fields.pop("text")}, **fields)


@dataclass(frozen=True)
class GenerationRequest:
    id: str
    # None: the only model of the kind that fits.
    model: str | None
    prompts: tuple[Prompt, ...]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    n: int = 1
    # The reply also ends at the context length.
    max_tokens: int | None = None
    constraint: Constraint | None = None
    # How many alternatives to give with each token's logprob.
    logprobs: int | None = None
    score_prompt: bool = False
    embed_prompt: bool = False
    # The digest of the key that sent it. Owners take turns in the queue, and share no cached prefix.
    owner: str = ""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


class SettledRequest(NamedTuple):
    """A tokenized request of one choice, with which another gateway gets the same text from a worker."""

    # A serialised `GenerateRequest` with no progress: the prompt's ids, the seed, the sampling and the constraint.
    message: bytes
    max_tokens: int | None
    open_ended: bool
    opens_reasoning: bool
    prompt_fingerprint: str


@dataclass(slots=True)
class Delta:
    choice: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    logprobs: list[TokenScore] = field(default_factory=list)
    # These two come whole, in a choice's first delta.
    prompt_logprobs: Sequence[TokenScore] = ()
    embedding: Sequence[float] = ()
    stop_string: str = ""

    def merge(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish, self.stop_string = later.finish, later.stop_string
        self.logprobs += later.logprobs
        self.prompt_logprobs = self.prompt_logprobs or later.prompt_logprobs
        self.embedding = self.embedding or later.embedding
