"""BLOOM and Falcon, on stock servers, and Petals' names for all three families."""

import shutil
from pathlib import Path

import pytest

from benchmarks.stock import swarm as stock
from petalgate_worker.swarm.naming import derived_prefix
from tests.interop.swarms import greedy, serve

# The layout of Falcon 40B and 180B. Stock servers fail on that of 7B.
CONFIGS = {"bloom": {}, "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2}}


@pytest.mark.parametrize(("family", "prefix"), [("bloom", "bloom-petals"), ("falcon", "falcon")])
def test_stock_servers_give_the_text_of_transformers(launch, zoo, family, prefix):
    model = zoo.get(family, family=family, **CONFIGS[family])
    peer, _ = stock.servers(launch, ["0:2", "2:4"], model=model, dht_prefix=prefix, threads=1)
    swarm = serve(launch, nodes=2, model=model, peer=peer, max_step_tokens=32)
    cases = [greedy(model, list(range(first, last)), 30) for first, last in [(5, 9), (100, 190)]]
    assert all(len(set(text)) > 3 for _, text in cases)
    streams = [swarm.stream(**request) for request, _ in cases]
    assert [stream.read().text for stream in streams] == [text for _, text in cases]


def test_prefixes_are_those_that_petals_derives(launch, zoo):
    families = {
        "org/Llama-3.1-8B": "llama",
        "org/Llama-2-7b-hf": "llama",
        "org/bloom-1.7b": "bloom",
        "org/falcon-7.5b": "falcon",
    }
    # Petals derives a prefix only for a hub id, so the configs go into a hub cache.
    cache, commit = launch.folder / "hub", "0" * 40
    for name, family in families.items():
        repository = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(zoo.get(f"plain-{family}", family=family), repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    env = {"TRANSFORMERS_CACHE": str(cache)}
    script = Path(__file__).with_name("stock_calls.py")
    theirs = stock.result(stock.start(launch, "prefixes", env, script, model=",".join(families)))
    assert theirs == {name: derived_prefix(name, family) for name, family in families.items()}
