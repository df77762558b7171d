import pytest

from petalgate.launch.process_specs import with_a_node_per_card
from petalgate_common.config.launch_settings import JoinSettings, UpSettings
from petalgate_common.config.settings import WorkerSettings
from tests.support.nvidia import P40, RTX_3090, with_cards


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two P40s and an RTX 3090, with a build of torch as pip lists it."""

    def machine(build, visible=None):
        (tmp_path / "torch-2.13.0.dist-info").mkdir()
        metadata = f"Name: torch\nVersion: 2.13.0+{build}\nRequires-Dist: nvidia-cudnn-{build[:4]}\n"
        (tmp_path / "torch-2.13.0.dist-info/METADATA").write_text(metadata)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PATH", with_cards(tmp_path, P40, P40, RTX_3090)["PATH"])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3" if visible is None else visible)

    return machine


@pytest.mark.parametrize(
    ("build", "options", "visible", "counts"),
    [
        ("cu126", {}, None, (1, 3)),
        ("cu130", {}, None, (1, 1)),
        ("cpu", {}, None, (2, 2)),
        ("cu126", {}, "2,0", (1, 2)),
        ("cu126", {}, "", (2, 2)),
        ("cu126", {"device": "cuda:1"}, None, (1, 1)),
        ("cu126", {"device": "cpu"}, None, (2, 2)),
        ("cu126", {"workers": 2, "nodes": 0}, None, (2, 0)),
    ],
)
def test_up_gives_each_card_that_it_can_use_a_node(machine, build, options, visible, counts):
    machine(build, visible)
    settings = with_a_node_per_card(UpSettings(**options))
    assert (settings.workers, settings.nodes) == counts


def test_join_gives_each_card_a_node_and_starts_no_worker(machine):
    machine("cu126")
    settings = with_a_node_per_card(JoinSettings(url="http://127.0.0.1:1"))
    assert (settings.workers, settings.nodes) == (0, 3)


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
