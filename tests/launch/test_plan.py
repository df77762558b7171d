import json
import re

import pytest

from petalgate_proto.launching import PlanSettings
from petalgate_proto.process import StartupError
from petalgate_worker.forecast import forecast
from tests.support.processes import PETALGATE

# 32 blocks of 218 million weights, and 1.05 billion at the ends.
EIGHT_BILLION = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def plan(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(EIGHT_BILLION))

    def plan(memory, **options):
        forecast(PlanSettings(model=str(tmp_path), memory=memory, **{"device": "cuda", **options}))
        return capsys.readouterr().out

    return plan


def test_spans_follow_the_memory_that_the_workers_leave(plan):
    assert re.findall(r"(up|join) .*--blocks (\S+)", plan("24G,16G,8G")) == [
        ("up", "0:15"),
        ("join", "15:27"),
        ("join", "27:32"),
    ]


@pytest.mark.parametrize(
    ("memory", "options", "chosen"),
    [
        ("24G", {}, "bfloat16 --quantize none"),
        ("8G,8G", {}, "bfloat16 --quantize int8"),
        ("8G", {"workers": 1}, "bfloat16 --quantize nf4"),
        ("24G", {"quantize": "nf4"}, "bfloat16 --quantize nf4"),
        ("64G", {"device": "cpu"}, "float32 --quantize none"),
    ],
)
def test_the_most_exact_form_that_fits_is_chosen(plan, memory, options, chosen):
    assert f"It fits with --dtype {chosen}," in plan(memory, **options)


@pytest.mark.parametrize("memory", ["6G", "3G,100G"])
def test_a_model_that_does_not_fit(plan, memory):
    with pytest.raises(StartupError, match=r"does not fit.* 3\.9 GiB of that for 2 workers on the first"):
        plan(memory)


def test_plan_gets_no_weights_and_foretells_the_window_that_up_then_has(launch, hub, tiny):
    process = launch.run(
        [PETALGATE, "plan", "zoo/tiny", "--memory", "2M", "--workers", "1", "--device", "cpu"], hub.env
    )
    assert process.wait() == 0
    assert hub.downloads == ["config.json"]
    context = int(re.search(r"a context of ([\d,]+)", process.log)[1].replace(",", ""))
    swarm = launch.up(model=tiny, workers=1, nodes=1, max_memory="2M")
    assert swarm.http.get("/v1/models").json()["data"][0]["max_model_len"] == context < 4096
