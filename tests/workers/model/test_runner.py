"""Packed steps give the logits of plain transformers, however the rows are cut, forked and rewound."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.layers.quantized import Nf4Linear
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from tests.support.families import FAMILIES, SWITCH, family_model
from tests.support.models import STOCK_TYPES, VOCAB_SIZE, reference


class Model:
    def __init__(self, folder, kv_tokens=4096, device="cpu", quantize="none"):
        self.folder = folder
        architecture = Architecture(SafetensorsSource(str(folder)))
        placement = Placement(torch.device(device), torch.float32, quantize=quantize)
        self.head = EmbeddingAndHead(architecture, placement)
        layout = architecture.cache_layout(range(4), torch.float32)
        kv_bytes = layout.bytes_for(kv_tokens) * (100 if layout.needs_snapshots else 1)
        self.runner = ModelRunner(architecture, range(4), placement, kv_bytes)

    def step(self, *rows):
        """Each row is (sequence, all its tokens, start, parent). Checks the logits of those that are done."""
        packed = [
            Row(number, start, len(ids) - start, len(ids) - start, parent, len(ids))
            for number, ids, start, parent in rows
        ]
        hidden = self.head.embed([token for _, ids, start, _ in rows for token in ids[start:]], packed)
        ((answers, hidden),) = self.runner.run([StepInput(0, packed, hidden)], range(4))
        done = [row for row, answer in zip(rows, answers, strict=True) if answer.outcome is Outcome.DONE]
        expected = [reference(self.folder).logits(ids)[start:] for _, ids, start, _ in done]
        if done:
            # transformers runs a recurrence in chunks, which rounds otherwise.
            atol = 2e-3 if self.runner.layout.state_bytes else 5e-4
            torch.testing.assert_close(self.head.logits(hidden).cpu(), torch.cat(expected), atol=atol, rtol=0)
        return answers


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "phi3-longrope"])
def test_any_mix_of_decoding_prefill_rewind_and_fork(zoo, family, device):
    model = Model(family_model(zoo, family), device=device)
    rng = random.Random(1)
    held = {}
    for _ in range(14):
        rows = []
        chosen = rng.sample(range(7), 4)
        for number in chosen:
            idle = [other for other in held if other not in chosen]
            parent = rng.choice(idle) if idle and rng.random() < 0.2 else None
            before = held.get(number if parent is None else parent, [])
            start = rng.choice([len(before)] * 3 + [rng.randint(0, len(before))])
            rows.append(
                (
                    number,
                    before[:start] + tokens(rng.choice([1, 1, 1, 3, 3, 40]), rng.random()),
                    start,
                    parent,
                )
            )
        answers = model.step(*rows)
        if model.runner.layout.needs_snapshots:
            # A row that starts where there is no snapshot starts again from the nearest.
            pairs = zip(rows, answers, strict=True)
            again = [
                (n, ids, got.cached, parent)
                for (n, ids, _, parent), got in pairs
                if got.outcome is Outcome.MISS
            ]
            retried = iter(model.step(*again) if again else ())
            answers = [next(retried) if each.outcome is Outcome.MISS else each for each in answers]
        assert answers == [Answer(Outcome.DONE, len(ids)) for _, ids, _, _ in rows]
        held.update({number: ids for number, ids, _, _ in rows})


def test_a_miss_and_a_full_row_leave_the_others_right(tiny):
    model = Model(tiny, kv_tokens=64)
    first = tokens(21)
    model.step((1, first[:20], 0, None), (2, tokens(5, 2), 0, None))
    answers = model.step((2, tokens(9, 2), 8, None), (3, tokens(40, 3), 0, None), (1, first, 20, None))
    assert answers == [Answer(Outcome.MISS, 5), Answer(Outcome.FULL, 0), Answer(Outcome.DONE, 21)]


def test_a_fork_shares_pages_and_outlives_its_parent(tiny):
    model = Model(tiny)
    parent = tokens(70)
    model.step((1, parent, 0, None))
    model.step((2, [*parent[:68], 5], 68, 1))
    assert model.runner.occupancy.used_tokens == 80 + 16
    model.runner.release(0, [1])
    model.step((3, tokens(30, 3), 0, None), (2, [*parent[:68], 5, 6], 69, None))


def test_parts_of_a_span_add_up_to_the_whole(tiny):
    model = Model(tiny)
    ids = tokens(10)
    hidden = model.head.embed(ids)
    for sequence, (part, outputs) in enumerate([(range(1), 10), (range(1, 4), 2)]):
        ((_, hidden),) = model.runner.run([StepInput(0, [Row(sequence, 0, 10, outputs)], hidden)], part)
    torch.testing.assert_close(model.head.logits(hidden), reference(tiny).logits(ids)[-2:], atol=5e-4, rtol=0)


def test_one_owners_nan_does_not_reach_another(tiny):
    model = Model(tiny)
    for start, poisoned, clean in [(0, 30, 3), (3, 1, 1)]:
        inputs = [
            StepInput(1, [Row(1, 30 if start else 0, poisoned, 1)], torch.full((poisoned, 64), torch.nan)),
            StepInput(2, [Row(1, start, clean, 1)], model.head.embed(tokens(clean))),
        ]
        bad, good = model.runner.run(inputs, range(4))
        assert bad.hidden.isnan().all()
        assert good.hidden.isfinite().all()


def test_kv_tensors_follow_the_tokens_in_use(tiny):
    model = Model(tiny, kv_tokens=100_000)

    def slots():
        return len(model.runner._cache._pools[0].layers[0])

    kept = tokens(11)
    model.step((1, kept[:10], 0, None))
    small = slots()
    model.runner.run([StepInput(0, [Row(2, 0, 1, 1, reserve=4000)], model.head.embed([1]))], range(4))
    assert small < 4000 < slots() < 8000
    model.runner.release(0, [2])
    assert slots() == small
    model.step((1, kept, 10, None))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.15), ("nf4", 0.7)])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_quantised_blocks_are_close_and_no_row_affects_another(zoo, family, quantize, error, device):
    # Every expert takes part, since a router's near-tie would swamp the error of rounding.
    mixture = {"num_local_experts": 2} if family == "mixtral" else {}
    folder = zoo.get(f"quantised-{family}", **FAMILIES[family] | mixture)
    model, ids = Model(folder, device=device, quantize=quantize), tokens(20)
    own = StepInput(0, [Row(1, 0, 20, 20)], model.head.embed(ids))
    loud = StepInput(1, [Row(1, 0, 5, 5)], 1000 * model.head.embed(tokens(5, 1)))
    (alone,), (together, _) = model.runner.run([own], range(4)), model.runner.run([own, loud], range(4))
    torch.testing.assert_close(together.hidden, alone.hidden, atol=1e-3, rtol=0)
    found, exact = model.head.logits(alone.hidden).cpu(), reference(folder).logits(ids)
    assert 1e-4 < (found - exact).norm() / exact.norm() < error


@pytest.mark.parametrize("columns", [33, 48, 64, 96, 576])
def test_nf4_rounds_as_finely_at_any_width(columns):
    torch.manual_seed(0)
    linear = torch.nn.Linear(columns, 64, bias=False).requires_grad_(False)
    linear.weight.normal_()
    held = Nf4Linear(linear)(torch.eye(columns)).T
    assert 0.05 < (held - linear.weight).norm() / linear.weight.norm() < 0.1


def test_each_longrope_row_has_the_table_of_its_own_length(zoo):
    model = Model(family_model(zoo, "phi3-longrope"))
    short, long = tokens(SWITCH + 1), tokens(SWITCH + 9, 1)
    model.step((1, short[: SWITCH - 1], 0, None), (2, long[:-1], 0, None))
    answers = model.step((2, long, len(long) - 1, None), (1, short[:SWITCH], SWITCH - 1, None))
    assert [answer.outcome for answer in answers] == [Outcome.DONE] * 2

    # Neither outgrowing the first table nor a fork may mix the two.
    assert model.step((1, short, SWITCH, None), (3, long[:20], 16, 2)) == [Answer(Outcome.MISS, 0)] * 2
    assert model.step((1, short, 0, None)) == [Answer(Outcome.DONE, SWITCH + 1)]
    model.runner.release(0, [1, 2])
    assert model.runner.occupancy.used_tokens == 0


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_load_from_transformers_stacked_form_too(zoo, family, tmp_path):
    folder = family_model(zoo, family)
    shutil.copy(folder / "config.json", tmp_path)
    stacked = reference(folder).model.state_dict()
    assert "model.layers.1.mlp.experts.gate_up_proj" in stacked
    assert not any(
        "gate_up_proj" in name for file in folder.glob("*.safetensors") for name in load_file(file)
    )
    save_file(stacked, tmp_path / "model.safetensors")
    model = Model(tmp_path)
    model.folder = folder
    assert model.step((1, tokens(30), 0, None)) == [Answer(Outcome.DONE, 30)]


@pytest.mark.parametrize("absent", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_head_is_tied_only_where_the_checkpoint_lacks_one_of_the_pair(tiny, tmp_path, absent):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    config = json.loads((tiny / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    tensors = {name: value for name, value in load_file(tiny / "model.safetensors").items() if name != absent}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert Model(tmp_path).step((1, tokens(9), 0, None)) == [Answer(Outcome.DONE, 9)]


def test_the_size_of_a_mixture_counts_every_expert_as_it_is_held(zoo):
    folder = family_model(zoo, "mixtral")
    sizes = {name: p.numel() for name, p in reference(folder).model.model.layers.named_parameters()}
    kept = sum(size for name, size in sizes.items() if "norm" in name or ".gate.weight" in name)
    architecture = Architecture(SafetensorsSource(str(folder)))
    assert architecture.block_bytes(range(4), torch.float32) == 4 * sum(sizes.values())
    assert architecture.block_bytes(range(4), torch.float32, "int8") == sum(sizes.values()) + 3 * kept
    # What is not quantised is still a parameter.
    layers = Model(folder, quantize="int8").runner._layers.values()
    assert 0 < sum(p.numel() for layer in layers for p in layer.parameters()) <= kept


@pytest.mark.parametrize("prefix", ["", "transformer."])
@pytest.mark.parametrize("family", STOCK_TYPES)
def test_the_embedding_and_head_of_a_model_for_stock_servers(zoo, family, prefix, tmp_path):
    folder = zoo.get(family, family=family)
    shutil.copy(folder / "config.json", tmp_path)
    tensors = {
        prefix + k.removeprefix("transformer."): v for k, v in load_file(folder / "model.safetensors").items()
    }
    # The shard of the blocks is named and absent: a worker must not need it.
    shards = {name: "blocks" if name.startswith(f"{prefix}h.") else "head" for name in tensors}
    save_file({name: tensors[name] for name in tensors if shards[name] == "head"}, tmp_path / "head")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    architecture = Architecture(SafetensorsSource(str(tmp_path)))
    head = EmbeddingAndHead(architecture, Placement(torch.device("cpu"), torch.float32))

    plain, ids, last = reference(folder).model, tokens(9), []
    with plain.transformer.ln_f.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0][0])):
        expected = plain(torch.tensor([ids]), output_hidden_states=True)
    torch.testing.assert_close(head.embed(ids), expected.hidden_states[0][0])
    torch.testing.assert_close(head.logits(last[0]), expected.logits[0], atol=1e-4, rtol=0)
    if family == "bloom":
        with pytest.raises(
            StartupError, match=r"cannot hold the blocks of a bloom model.*stock Petals server"
        ):
            architecture.block_bytes(range(1), torch.float32)
