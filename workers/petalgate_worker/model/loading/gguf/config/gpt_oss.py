"""OpenAI's gpt-oss."""

from petalgate_worker.model.loading.gguf.config import shared
from petalgate_worker.model.loading.gguf.config.shared import Config, ModelFile


def gpt_oss(file: ModelFile) -> Config:
    keys, config = file.keys, shared.decoder(file, "gpt_oss")
    keys.ignore("feed_forward_length")
    if config["rope_parameters"]["rope_type"] == "yarn":
        # The published models do not truncate, and their first files are older than this key.
        config["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, False)
    return config | {
        **shared.experts(keys),
        **shared.attention_bias(file),
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": shared.window_layer_types(keys, config["num_hidden_layers"], period=2),
    }
