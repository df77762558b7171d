"""Checkpoints as they are published give the tensors and the logits that plain transformers has."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.model_config import read_config
from tests.support import quantized
from tests.support.published import LAYOUTS, publish, reference
from tests.support.stored_tensors import filled, open_names, pieces

TOKENS = torch.arange(3, 40)[None]
QUANTIZED = [name for name, layout in LAYOUTS.items() if layout.quantizer]
LAYER = "model.layers.1"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    made = {}

    def get(layout):
        if layout not in made:
            made[layout] = publish(layout, tmp_path_factory.mktemp(layout))
        return made[layout]

    return get


@pytest.fixture
def edited(published, tmp_path):
    """A copy as one file, with these tensors added or, for None, taken out."""

    def edit(layout, changes, folder=tmp_path / "model", **keys):
        original = published(layout).folder
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        tensors = {name: t for path in original.glob("*.safetensors") for name, t in load_file(path).items()}
        quantized.save(folder, {name: t for name, t in (tensors | changes).items() if t is not None})
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | keys)
        )
        return folder

    return edit


def text_tensors(model):
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder).state_dict()


def specs(checkpoint, names):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(read_config(checkpoint))
    return [names.spec(name, view.shape) for name, view in pieces(model)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_gives_transformers_tensors_and_logits(published, layout, caplog):
    folder, twin = published(layout)
    ours = filled(folder)
    assert "does not use" not in caplog.text
    plain = reference(twin)
    torch.testing.assert_close(text_tensors(ours), text_tensors(plain), rtol=1e-6, atol=0)
    with torch.no_grad():
        found, expected = (model(TOKENS, use_cache=False).logits for model in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_transformers_decodes_gpt_oss_files_as_we_do(published):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = published("gpt_oss-mxfp4").folder
    stored = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    stacks = {name: t for name, t in filled(folder).state_dict().items() if f"{name}_blocks" in stored}
    assert len(stacks) == 8
    for name, ours in stacks.items():
        theirs = convert_moe_packed_tensors(
            stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32
        )
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("layout", QUANTIZED)
def test_quantised_matrices_stay_packed_and_know_their_memory_and_shards(published, layout, tmp_path):
    folder = published(layout).folder
    whole, names = open_names(folder)
    # As on a node, which has the index and then only the shards that it asks for.
    partial = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    checkpoint, listed = open_names(partial)
    listed.check()
    matrices = [
        spec
        for spec in specs(checkpoint, listed)
        if re.search(r"(experts\.1|mlp)\.(up|down)_proj\.w", spec.name)
    ]
    assert len({checkpoint.linear_method(spec).stored_name for spec in matrices}) == len(matrices) > 0
    for spec in matrices:
        method = checkpoint.linear_method(spec)
        assert checkpoint.shard_for(spec) in method.shards == checkpoint.shards_for(spec)
        links = [partial / shard for shard in method.shards]
        for link in links:
            link.symlink_to(folder / link.name)
        weight = method.load()
        assert weight.data.nbytes == method.memory_bytes < 1.2 * spec.shape.numel()
        assert torch.equal(weight.dequantize(), whole.read(names.spec(spec.name, spec.shape)))
        for link in links:
            link.unlink()


@pytest.mark.parametrize(
    ("layout", "changes", "reason"),
    [
        ("glm4_moe", {"model.norm.weight": None}, "lacks the tensor model.norm.weight;"),
        ("glm4_moe", {"lm_head.weight": None}, "lacks the tensor lm_head.weight;"),
        ("glm4_moe", {f"{LAYER}.mlp.gate.e_score_correction_bias": None}, "lacks the tensor .*e_score"),
        (
            "minimax_m2",
            {f"{LAYER}.block_sparse_moe.experts.2.w3.weight": None},
            f"lacks the tensor {LAYER}.mlp.experts.2.up_proj.weight;",
        ),
        ("gpt_oss", {f"{LAYER}.mlp.experts.down_proj_bias": None}, "0.down_proj.bias and 3 more"),
        ("olmo_hybrid", {f"{LAYER}.linear_attn.k_conv1d.weight": None}, "not the linear_attn.k_conv1d"),
        *(
            (layout, {name: torch.ones(size)}, f"has the tensor {name}, but")
            for layout, name, size in [
                ("minimax_m2", f"{LAYER}.self_attn.q_proj.bias", 64),
                ("minimax_m2", f"{LAYER}.self_attn.q_proj.weight_scale", 1),
                ("minimax_m2", f"{LAYER}.post_feedforward_layernorm.weight", 64),
                ("minimax_m2", f"{LAYER}.block_sparse_moe.experts.4.w1.weight", 1),
                ("minimax_m2", "model.layers.4.input_layernorm.weight", 64),
                ("minimax_m2", "model.embedding_norm.weight", 64),
                ("minimax_m2", "lm_head.bias", 320),
                ("glm4_moe", "model.layers.5.input_layernorm.weight", 64),
                ("gpt2", "h.4.ln_1.weight", 64),
                ("gemma3", "language_model.model.layers.1.mlp.up_proj.bias", 96),
                ("gemma3", "language_model.lm_head.bias", 320),
            ]
        ),
    ],
)
def test_a_tensor_too_few_or_too_many_is_refused_by_name(edited, layout, changes, reason):
    _, names = open_names(edited(layout, changes))
    with pytest.raises(StartupError, match=reason):
        names.check()


def test_tensors_that_change_no_logit_are_skipped_or_logged(edited, caplog):
    known = ["self_attn.rotary_emb.inv_freq", "self_attn.k_scale", "self_attn.q_proj.input_scale"]
    changes = {f"{LAYER}.{name}": torch.ones(1) for name in known}
    changes |= {
        "model.layers.4.input_layernorm.weight": torch.ones(64),
        "model.vision_tower.norm.bias": torch.ones(1),
    }
    changes |= {"v_head.summary.weight": torch.ones(1), f"{LAYER}.self_attn.q_proj.bias": torch.zeros(64)}
    open_names(edited("minimax_m2", changes, num_mtp_modules=1))[1].check()
    (message,) = caplog.messages
    assert message.endswith(f"does not use: {LAYER}.self_attn.q_proj.bias, v_head.summary.weight")


@pytest.mark.parametrize(
    ("layout", "name", "shape"),
    [
        ("gpt_oss", f"{LAYER}.mlp.experts.gate_up_proj", (4, 64, 256)),
        ("gpt_oss", f"{LAYER}.mlp.experts.down_proj", (5, 96, 64)),
        ("gpt_oss-mxfp4", f"{LAYER}.mlp.experts.down_proj_scales", (4, 64, 2)),
        ("gpt2", "ln_f.weight", (32,)),
    ],
)
def test_a_tensor_of_the_wrong_shape_is_refused_by_name(edited, layout, name, shape):
    folder = edited(layout, {name: torch.ones(shape, dtype=torch.uint8 if "mxfp4" in layout else None)})
    with pytest.raises(StartupError, match=rf"{name} in .* {re.escape(str(list(shape)))}, but config"):
        filled(folder)


def test_a_tied_head_is_the_embedding_unless_the_file_has_its_own(edited, published):
    tied = filled(published("gpt2").folder)
    assert torch.equal(tied.lm_head.weight, tied.transformer.wte.weight)
    head = torch.randn(320, 64)
    assert torch.equal(filled(edited("gpt2", {"lm_head.weight": head})).lm_head.weight, head)


def test_a_quantised_matrix_that_the_model_holds_transposed(edited):
    stored, meant = quantized.write_gptq(torch.randn(64, 64), 4, 32)
    changes = {f"h.0.attn.c_proj.{suffix}": t for suffix, t in (stored | {"weight": None}).items()}
    folder = edited(
        "gpt2", changes, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32}
    )
    torch.testing.assert_close(filled(folder).transformer.h[0].attn.c_proj.weight, meant.T)


def test_one_file_on_the_hub_is_checked_from_its_header(edited, hub, tmp_path):
    edited("gpt2", {"ln_f.bias": None}, hub.root / "model")
    _, names = open_names("org/model")
    with pytest.raises(StartupError, match=r"lacks the tensor transformer\.ln_f\.bias"):
        names.check()
    assert not list((tmp_path / "home").rglob("model.safetensors"))


def test_a_check_that_had_no_names_takes_effect_when_the_file_comes(edited, hub):
    edited("gpt2", {"h.4.ln_1.weight": torch.ones(64)}, hub.root / "model")
    checkpoint, names = open_names("org/model")
    hub.statuses["model.safetensors"] = 403
    names.check()
    spec = names.spec("transformer.ln_f.bias", (64,))
    hub.statuses.clear()
    with pytest.raises(StartupError, match=r"has the tensor h\.4\.ln_1"):
        checkpoint.read(spec)


@pytest.mark.parametrize("layout", ["gpt2", "gpt_oss-mxfp4", "minimax_m2-fp8"])
def test_what_was_asked_before_one_file_came_gives_its_tensors(edited, hub, layout):
    local, names = open_names(edited(layout, {}, hub.root / "model"))
    checkpoint, pending = open_names("org/model")
    asked = specs(checkpoint, pending)
    methods = [checkpoint.linear_method(spec) if len(spec.shape) == 2 else None for spec in asked]
    assert checkpoint.tensor_names() is None
    for spec, method in zip(asked, methods, strict=True):
        found = method.load().dequantize() if method else checkpoint.read(spec)
        assert torch.equal(found, local.read(names.spec(spec.name, spec.shape)))
        assert not method or method.memory_bytes == method.load().data.nbytes
