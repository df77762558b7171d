import pytest

from petalgate.launch.process_specs import with_a_node_per_card
from petalgate_common.config.launch_settings import JoinSettings, UpSettings
from petalgate_common.config.settings import WorkerSettings
from tests.support.nvidia import P40, RTX_3090, with_cards


@pytest.mark.parametrize(
    ("options", "visible", "counts"),
    [
        ({}, None, (1, 3)),
        ({}, "2,0", (1, 2)),
        ({}, "", (2, 2)),
        ({"device": "cuda:1"}, None, (1, 1)),
        ({"device": "cpu"}, None, (2, 2)),
        ({"workers": 2, "nodes": 0}, None, (2, 0)),
    ],
)
def test_up_gives_each_card_a_node(options, visible, counts, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", with_cards(tmp_path, P40, P40, RTX_3090)["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    settings = with_a_node_per_card(UpSettings(**options))
    assert (settings.workers, settings.nodes) == counts


def test_join_gives_each_card_a_node_and_starts_no_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", with_cards(tmp_path, P40, P40)["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    settings = with_a_node_per_card(JoinSettings(url="http://127.0.0.1:1"))
    assert (settings.workers, settings.nodes) == (0, 2)


@pytest.mark.parametrize(
    ("options", "device", "limits"),
    [
        ({}, "cpu", (256, 32)),
        ({}, "cuda", (2048, 128)),
        ({"max_step_tokens": 256}, "cuda", (256, 128)),
        ({"max_active": 32}, "cuda", (2048, 32)),
    ],
)
def test_a_worker_gets_the_defaults_of_the_device_that_it_chooses(options, device, limits):
    sent = WorkerSettings.merge(UpSettings(**options), local=True).to_json()
    settings = WorkerSettings.model_validate_json(sent).for_device(device)
    assert (settings.max_step_tokens, settings.max_active) == limits


def test_localais_variable_beats_a_gpus_default(monkeypatch):
    monkeypatch.setenv("PYTHON_GRPC_MAX_WORKERS", "3")
    assert WorkerSettings().for_device("cuda").max_active == 3
