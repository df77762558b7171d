"""The kinds of model, and the choice of a model whose kind fits a request."""

from collections.abc import Callable, Mapping

from petalgate.pool.errors import UnknownModelError, WrongModelKindError
from petalgate.pool.request import GenerationRequest, TextPair
from petalgate_common.cluster.model_messages import ModelKind
from petalgate_proto.v1 import worker_pb2 as pb

# The kinds that can serve a request, best first.
Kinds = tuple[ModelKind, ...]

CHAT: Kinds = ("chat",)
EMBEDDING: Kinds = ("embedding", "chat")
RERANK: Kinds = ("rerank",)
ANY_KIND: Kinds = ("chat", "embedding", "rerank")

_BY_NUMBER: dict[int, ModelKind] = {pb.MODEL_KIND_EMBEDDING: "embedding", pb.MODEL_KIND_RERANK: "rerank"}
_NAMES = {"chat": "a chat model", "embedding": "an embedding model", "rerank": "a reranking model"}
_ROUTES = {"chat": "/v1/chat/completions", "embedding": "/v1/embeddings", "rerank": "/v1/rerank"}


def kind_of(state: pb.WorkerState) -> ModelKind:
    return _BY_NUMBER.get(state.kind, "chat")


def kinds_for(request: GenerationRequest) -> Kinds:
    if not request.embed_prompt:
        return CHAT
    return RERANK if isinstance(request.prompts[0], TextPair) else EMBEDDING


def choose_model(
    model: str | None, kinds: Kinds, served: Mapping[str, ModelKind], resolve: Callable[[str | None], str]
) -> str:
    """With no `model`, the only one of the best kind that is served. `resolve` refuses an unknown name."""
    fitting = [name for kind in kinds for name in sorted(served) if served[name] == kind]
    if model is None and fitting:
        if sum(served[name] == served[fitting[0]] for name in fitting) > 1:
            raise UnknownModelError(f"name a model; the models are: {', '.join(fitting)}", "model")
        return fitting[0]
    problem = f"this route needs {_NAMES[kinds[0]]}"
    if model is not None or not served:
        model = resolve(model)
        if (kind := served.get(model, kinds[0])) in kinds:
            return model
        problem = f"{model} is {_NAMES[kind]}, for {_ROUTES[kind]}; {problem}"
    advice = f"use {' or '.join(fitting)}" if fitting else "none is served"
    raise WrongModelKindError(f"{problem}: {advice}", "model")
