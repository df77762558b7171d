"""A client of LocalAI's backend protocol, made from its field numbers and sharing nothing with our stubs."""

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

UNINITIALIZED, BUSY, READY, ERROR = 0, 1, 2, -1

# A * marks a repeated field.
_MESSAGES = {
    "HealthMessage": {},
    "Message": {"string": {"role": 1, "content": 2}},
    "PredictOptions": {
        "string": {"Prompt": 1, "LogitBias": 23, "Grammar": 29, "Embeddings": 36, "ModelIdentity": 54},
        "int32": {"Seed": 2, "Tokens": 4, "TopK": 5},
        "float": {
            "Temperature": 9,
            "Penalty": 10,
            "FrequencyPenalty": 17,
            "PresencePenalty": 18,
            "TopP": 32,
            "MinP": 53,
        },
        "bool": {"IgnoreEOS": 14, "UseTokenizerTemplate": 43},
        "*string": {"StopPrompts": 13},
        "*Message": {"Messages": 44},
    },
    "Reply": {"bytes": {"message": 1}, "int32": {"tokens": 2, "prompt_tokens": 3}},
    "Result": {"string": {"message": 1}, "bool": {"success": 2}},
    "ModelOptions": {
        "string": {"Model": 1, "ModelFile": 21, "DType": 67},
        "int32": {"ContextSize": 2},
        "bool": {"CUDA": 28},
        "*string": {"Options": 62},
    },
    "TokenizationResponse": {"int32": {"length": 1}, "*int32": {"tokens": 2}},
    "EmbeddingResult": {"*float": {"embeddings": 1}},
    "StatusResponse": {"int32": {"state": 1}},
}
_CALLS = {
    "Health": ("HealthMessage", "Reply"),
    "LoadModel": ("ModelOptions", "Result"),
    "Predict": ("PredictOptions", "Reply"),
    "PredictStream": ("PredictOptions", "Reply"),
    "TokenizeString": ("PredictOptions", "TokenizationResponse"),
    "Embedding": ("PredictOptions", "EmbeddingResult"),
    "Status": ("HealthMessage", "StatusResponse"),
    "Free": ("HealthMessage", "Result"),
}


def _message_classes():
    file = descriptor_pb2.FileDescriptorProto(name="wire.proto", package="backend", syntax="proto3")
    for name, groups in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for group, fields in groups.items():
            label, kind = "LABEL_REPEATED" if group[0] == "*" else "LABEL_OPTIONAL", group.lstrip("*")
            typed = (
                {"type_name": f".backend.{kind}"} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            )
            for field, number in fields.items():
                message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()


class Backend:
    """`backend.Predict(Prompt="hi")` and so on."""

    def __init__(self, address):
        self.address = address
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def __getattr__(self, name):
        request, reply = (_CLASSES[f"backend.{kind}"] for kind in _CALLS[name])
        kind = self.channel.unary_stream if name == "PredictStream" else self.channel.unary_unary
        call = kind(f"/backend.Backend/{name}", request.SerializeToString, reply.FromString)
        return lambda **fields: call(request(**fields), timeout=120, wait_for_ready=True)
