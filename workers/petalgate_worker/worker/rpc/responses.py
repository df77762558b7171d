"""The engine's deltas, as gRPC messages."""

from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.request import Delta, TokenLogprob
from petalgate_worker.tokenization.tokenizer import Tokenizer


def encode_response(generation: Generation, deltas: list[Delta], tokenizer: Tokenizer) -> pb.GenerateResponse:
    first = generation.sequences[0]

    def scored(score: TokenLogprob) -> pb.TokenScore:
        return pb.TokenScore(
            piece=tokenizer.token_bytes[score.token],
            logprob=score.logprob,
            silent=not first.view.text_bytes[score.token] or score.token in first.stop_ids,
            top=[
                pb.TokenScore(piece=tokenizer.token_bytes[token], logprob=logprob)
                for token, logprob in score.top
            ],
        )

    response = pb.GenerateResponse()
    for delta in deltas:
        reason = pb.FinishReason.ValueType(delta.finish or 0)
        message = response.deltas.add(
            choice=delta.choice,
            token_ids=delta.token_ids,
            text=delta.text,
            finish_reason=reason,
            cached_tokens=delta.cached_tokens,
            stop_string=generation.sequences[delta.choice].stop_string if delta.finish else "",
        )
        if delta.logprobs or delta.prompt_logprobs or delta.embedding:
            message.logprobs.extend(map(scored, delta.logprobs))
            message.prompt_logprobs.extend(map(scored, delta.prompt_logprobs))
            message.embedding.extend(delta.embedding)
    if generation.finished:
        response.usage.prompt_tokens = sum(len(prompt.token_ids) for prompt in generation.request.prompts)
        response.usage.completion_tokens = sum(choice.generated for choice in generation.sequences)
    return response
