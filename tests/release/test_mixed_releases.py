"""Processes of the last release and of today work together."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import multiaddr


def metric_names(gateway):
    """Each metric's name and type, and each sample's name with its labels' names."""
    families = list(text_string_to_metric_families(gateway.http.get("/metrics").text))
    samples = {(sample.name, *sorted(sample.labels)) for family in families for sample in family.samples}
    return samples | {(family.name, family.type) for family in families}


def test_each_gateway_drives_the_other_releases_worker_on_nodes_of_both(released, launch, tiny):
    first = launch.role("node", model=tiny, blocks="0:2", env=released)
    peer = multiaddr(first)
    launch.role("node", model=tiny, blocks="2:4", peer=peer)
    gateways = [launch.gateway(env=released), launch.gateway()]
    for gateway, env in zip(gateways, (None, released), strict=True):
        launch.role("worker", model=tiny, peer=peer, addr="127.0.0.1:0", gateway=gateway.url, env=env)
    texts = []
    for gateway in gateways:
        gateway.wait_whole(workers=1, nodes=2)
        texts.append(gateway.text(prompt="hi", max_tokens=16, temperature=0, ignore_eos=True))
        # A worker's refusal keeps its meaning on the way.
        refusal = gateway.post(prompt=[100_000], max_tokens=1)
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (400, "invalid_request_error")
    assert texts[0] == texts[1] != ""
    before, now = map(metric_names, gateways)
    assert sum(name.startswith("petalgate_") for name, *_ in before) > 30
    assert before - now == set()


def test_a_seed_gives_the_releases_texts_for_equal_prompts_and_for_several_choices(released, launch, tiny):
    texts = []
    for env in (released, None):
        gateway = launch.gateway(env=env)
        launch.role("worker", model=tiny, local=True, addr="127.0.0.1:0", gateway=gateway.url, env=env)
        gateway.wait_whole(workers=1)
        reply = gateway.complete(prompt=["X", "X"], n=2, seed=7, max_tokens=30, ignore_eos=True)
        texts.append([choice["text"] for choice in reply["choices"]])
    assert texts[0] == texts[1] and len(set(texts[0])) == 2
