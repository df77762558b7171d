"""The trace and the check at start decide from config.json alone, and give the reason for a refusal."""

import pytest
import torch
import transformers

from petalgate_common.config.launch_settings import PlanSettings
from petalgate_common.errors import StartupError
from petalgate_worker.model import check
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.attention.packed_step import PackedStep
from petalgate_worker.model.check import comparison
from petalgate_worker.model.check.comparison import Verdict
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.provision.plan import print_plan
from tests.support.families import family_model
from tests.support.runner import SplitModel

NAMED = (
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4", "gpt_oss", "deepseek_v3"),
    *("glm4_moe", "glm4_moe_lite", "minimax_m2", "llama4", "nemotron_h"),
)


@pytest.fixture
def open_config(tmp_path, monkeypatch):
    """A model of its type's default size, without weights, and with no verdicts remembered."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(check, "_verdicts", {})

    def open_config(kind, **options):
        transformers.AutoConfig.for_model(kind, **options).save_pretrained(tmp_path / "model")
        return Architecture(open_source(str(tmp_path / "model")))

    return open_config


@pytest.mark.parametrize("kind", NAMED)
def test_a_full_size_config_passes(open_config, kind):
    assert open_config(kind).refusal is None


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("bert", "not causal"),
        ("mpt", "do not call transformers' attention interface"),
        ("diffllama", "attend more than once"),
        ("doge", "masks of their own"),
        ("deepseek_v32", "sparse attention"),
        # Its scan runs across the sequences of a step, and the second's positions do not start at 0.
        ("mamba", "gives other logits"),
        ("marian", "gives other logits"),
    ],
)
def test_a_type_that_would_give_wrong_logits_is_refused(open_config, kind, reason):
    with pytest.raises(StartupError, match=reason):
        open_config(kind, num_hidden_layers=4).require_supported()


def test_plan_gives_the_same_answer(open_config, capsys):
    def plan(kind):
        print_plan(PlanSettings(model=open_config(kind).checkpoint.name, memory="64G,64G", device="cpu"))

    plan("qwen3_5")
    assert "It fits" in capsys.readouterr().out
    with pytest.raises(StartupError, match="gives other logits"):
        plan("mamba")


@pytest.mark.parametrize(
    ("kind", "lost"), [("gemma2", "softcap"), ("gpt_oss", "s_aux"), ("mistral", "window")]
)
def test_the_check_notices_what_attention_ignores(open_config, monkeypatch, kind, lost):
    attend_heads = PackedStep.attend_heads
    monkeypatch.setattr(
        PackedStep, "attend_heads", lambda *args: attend_heads(*args[:-1], args[-1] | {lost: None})
    )
    if lost == "window":
        monkeypatch.setattr(PackedStep, "_spec", lambda self, layer, _: KVCacheSpec.of(self._cache[layer]))
    assert open_config(kind, num_hidden_layers=2).refusal


def test_a_verdict_is_kept_for_its_config(open_config, monkeypatch):
    assert open_config("llama").refusal is None
    monkeypatch.setattr(check, "_verdicts", {})
    monkeypatch.setattr(check, "compare_with_transformers", lambda _: Verdict("it was checked again"))
    assert open_config("llama").refusal is None
    assert open_config("llama", mlp_bias=True).refusal == "it was checked again"


def test_a_check_that_the_machine_broke_runs_again_at_the_next_start(open_config, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("can't allocate memory")

    with monkeypatch.context() as broken:
        broken.setattr(comparison, "_packed_logits", out_of_memory)
        assert "allocate memory" in open_config("llama", num_hidden_layers=2).refusal
    monkeypatch.setattr(check, "_verdicts", {})
    assert open_config("llama", num_hidden_layers=2).refusal is None


@pytest.mark.parametrize("key", ["output_router_logits", "output_hidden_states"])
def test_outputs_that_a_fine_tune_left_on_do_no_harm(open_config, key):
    assert open_config("qwen3_moe", num_hidden_layers=2, **{key: True}).refusal is None


def test_a_falcon_that_we_cannot_hold_is_left_to_stock_servers(open_config):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert open_config("falcon", num_hidden_layers=2, rope_parameters=rope).stock_only


def test_each_layer_gets_the_cache_that_it_needs(open_config):
    def specs(kind):
        model = open_config(kind)
        return list(model.cache_specs(range(model.num_blocks), torch.float16).values())

    assert specs("deepseek_v3")[0].kv == KVCacheSpec(1, 512 + 64, torch.float16, latent=True)
    assert [layer.kv.window for layer in specs("gpt_oss")[:2]] == [128, None]
    assert [(layer.kv.window, layer.kv.chunked) for layer in specs("llama4")[2:4]] == [
        (8192, True),
        (None, False),
    ]
    recurrent, *_, full = specs("qwen3_next")
    assert (recurrent.kv, recurrent.state_size, full.state_size) == (None, 32 * 128 * 128 + 3 * 8192, 0)


def test_layers_that_share_their_kv_are_one_block_and_their_inputs_cross_a_cut(zoo):
    model = Architecture(open_source(str(family_model(zoo, "gemma4"))))
    assert model.blocks == [range(1), range(1, 2), range(2, 3), range(3, 7)]
    assert [layer.kv_source for layer in model.cache_specs(range(3, 4), torch.float32).values()] == [
        None,
        None,
        3,
        4,
    ]
    assert model.hidden_size == 64 + 7 * 8


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", "gemma4", "gpt_oss", "deepseek_v3", "llama4", "nemotron_h", "gpt2"]
)
def test_the_torch_forms_in_16_bits_stay_close(zoo, family):
    model, tokens = family_model(zoo, family), [list(range(5, 65))]
    exact = SplitModel(model).logits(tokens)
    errors = (SplitModel(model, torch.float16, "auto").logits(tokens, [30, 31]) - exact).norm(
        dim=2
    ) / exact.norm(dim=2)
    # A router's near-tie may send single tokens elsewhere.
    assert 0 < errors.median() < 0.03
