"""Fills transformers' text model through `StoredNames`, asking for tensors as the runner does."""

import torch
import transformers

from petalgate_worker.model.loading.model_config import read_config
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.stored_names import StoredNames


def open_names(model):
    checkpoint = open_source(str(model))
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(read_config(checkpoint))
    return checkpoint, StoredNames(empty, checkpoint)


def pieces(model):
    """Each name that the runner asks for, with the view of the model's tensor that it means."""
    for name, tensor in model.state_dict().items():
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        if getattr(getattr(module, "down_proj", None), "ndim", 0) != 3 or "_proj" not in key:
            yield name, tensor
            continue
        kinds, leaf = key.split("_proj")[0].split("_"), "bias" if key.endswith("bias") else "weight"
        transposed = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
        for i, expert in enumerate(tensor.mT if transposed and leaf == "weight" else tensor):
            parts = expert.chunk(len(kinds))
            if len(kinds) == 2 and not getattr(module, "is_concatenated", True):
                parts = expert[0::2], expert[1::2]
            for kind, part in zip(kinds, parts, strict=True):
                yield f"{path}.{i}.{kind}_proj.{leaf}", part


def filled(folder):
    checkpoint, names = open_names(folder)
    names.check()
    config = read_config(checkpoint)
    config.tie_word_embeddings = False
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, view in pieces(model):
        view.copy_(checkpoint.read(names.spec(name, view.shape)))
    return model.eval()
