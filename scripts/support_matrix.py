"""`make matrix`: tries every causal type of the installed transformers, and prints docs/types.md.

A type's verdict is that of the check at start, on its default config at full size. Each type that passes is then
tried apart from that check: transformers builds, saves and loads a small model, and the runner must give its logits.
"""

import json
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.check.shrink import VOCAB_SIZE, WINDOW, shrink
from petalgate_worker.model.loading.model_config import read_config
from petalgate_worker.model.loading.registry import open_source
from tests.support.runner import SplitModel

_LAYERS = 6
_TOLERANCE = 1e-3
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_HEAD = {"head_dim": 128}
# What the published configs have, where transformers' defaults make no model.
_NEEDED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 64, "moe_topk": 8},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
}


def verdict(kind: str, folder: Path) -> str | None:
    """Why the type is refused."""
    try:
        transformers.AutoConfig.for_model(kind, **_NEEDED.get(kind, {})).save_pretrained(folder / "config")
    except Exception:
        return "transformers has no default config for it, so it was not tried"
    try:
        model = Architecture(open_source(str(folder / "config")))
        if model.stock_only:
            return f"{model.refusal}; it runs on stock Petals servers"
        model.require_supported()
    except StartupError as error:
        return str(error).split(": ", 1)[1].rpartition("; ")[0]
    if not (error := _error(model, folder / "model")) <= _TOLERANCE:
        sys.exit(f"{kind} passes the check at start, but its logits are off by {error:.2g}")
    return None


@torch.no_grad()
def _error(real: Architecture, folder: Path) -> float:
    torch.manual_seed(0)
    _small_model(real, folder).save_pretrained(folder)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **_EAGER)
    sequences = torch.randint(3, VOCAB_SIZE, (2, 3 * WINDOW))
    expected = plain(input_ids=sequences, use_cache=False).logits
    found = SplitModel(folder).logits(sequences.tolist(), [7, 2 * WINDOW, 2 * WINDOW + 1])
    return float((found - expected).abs().max() / expected.abs().max())


def _small_model(real: Architecture, folder: Path) -> Any:
    full = shrink(json.loads(real.config.to_json_string(use_diff=False)))
    count = len(real.trace.layers)
    few = {
        key: value[-_LAYERS:] if isinstance(value, list) and len(value) == count else value
        for key, value in full.items()
    }
    few |= {
        key: _LAYERS for key in ("num_hidden_layers", "num_layers", "n_layer") if full.get(key, 0) > _LAYERS
    }

    def build(config: dict[str, Any]) -> Any:
        (folder / "config.json").write_text(json.dumps(config))
        model = transformers.AutoModelForCausalLM.from_config(
            read_config(open_source(str(folder))), dtype=torch.float32, **_EAGER
        )
        model(input_ids=torch.ones(1, 2, dtype=torch.int64), use_cache=False)
        return model

    folder.mkdir()
    try:
        model = build(few)
    except Exception:
        # Some of its settings name layers by their index.
        model = build(full)
    for name, parameter in model.named_parameters():
        # They start as ones and zeros, or so small that attention would hardly matter.
        spread = 0.1 if parameter.dim() < 2 else 0.5 / parameter.shape[-1] ** 0.5
        parameter.add_(torch.randn_like(parameter) * spread)
        # Gemma 4's unscaled scores would amplify rounding: transformers in float32 and float64 then differ by 0.5%.
        parameter.div_(8 if name.endswith("q_norm.weight") else 1)
    return model


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    by_reason = defaultdict(list)
    for kind in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with tempfile.TemporaryDirectory() as folder:
            reason = verdict(kind, Path(folder))
        print(kind, reason or "passes", file=sys.stderr)
        # What follows in brackets is an exception's text.
        by_reason[reason and reason.partition(" (")[0]].append(f"`{kind}`")
    passing = by_reason.pop(None, [])
    print(
        _PAGE.format(
            version=transformers.__version__, passing=len(passing), refused=sum(map(len, by_reason.values()))
        )
    )
    print(textwrap.fill(", ".join(passing) + ".", 120, break_on_hyphens=False))
    print("\n## Refused at start\n\n| reason | `model_type` |\n|---|---|")
    for reason, kinds in sorted(by_reason.items()):
        print(f"| {reason} | {', '.join(kinds)} |")


_PAGE = """\
# Model types

```sh
petalgate plan --model openai-community/gpt2 --memory 8G
```

That gives the verdict for a model's own config, which is what counts. This page, written by `make matrix`, has it for
the default config of each causal type of transformers {version}: {passing} pass, and {refused} do not.

## Pass

Each passes the [check at start](models.md#the-check-at-start). Apart from that check, a small model of each type that
transformers built, saved and loaded gave the same logits through the runner: cut in two, with two sequences in a step.
"""

if __name__ == "__main__":
    main()
