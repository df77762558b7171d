"""A model of Llama 3 8B's shape with random weights, for a machine that can download none."""

import json

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.report import RESULTS
from tests.support.models import BOS, EOS, make_tokenizer


def make(blocks: int) -> str:
    """Its folder. Only one block is in memory at a time."""
    folder = RESULTS / f"random-8b-{blocks}"
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        config = transformers.LlamaConfig(
            vocab_size=128256,
            hidden_size=4096,
            intermediate_size=14336,
            num_hidden_layers=blocks,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=8192,
            bos_token_id=BOS,
            eos_token_id=EOS,
        )
        config.save_pretrained(folder)
        tokenizer = make_tokenizer()
        # A token without text would send no event.
        tokenizer.add_tokens([f"w{number}x" for number in range(len(tokenizer), config.vocab_size)])
        tokenizer.save_pretrained(folder)
        with torch.device("meta"):
            shapes = transformers.LlamaForCausalLM(config).state_dict()
        files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
        for file in set(files.values()):
            tensors = {name: _random(shapes[name].shape) for name in files if files[name] == file}
            save_file(tensors, folder / file, {"format": "pt"})
        index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder)


def _random(shape: torch.Size) -> torch.Tensor:
    return (torch.ones(shape) if len(shape) == 1 else torch.empty(shape).uniform_(-0.03, 0.03)).bfloat16()
