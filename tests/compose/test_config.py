"""What compose makes of the files. It needs no engine."""

import re
from urllib.parse import urlsplit

import pytest

from petalgate_common.config.settings import DEFAULT_MODEL, GatewaySettings, NodeSettings, WorkerSettings
from tests.compose.project import Project
from tests.support.processes import ROOT

EXAMPLE = dict(re.findall(r"(?m)^#([A-Z_]+)=(.*)$", (ROOT / ".env.example").read_text()))


@pytest.fixture
def compose(tmp_path):
    return Project(tmp_path)


def published(services):
    return {
        name: [(p["host_ip"], p["published"]) for p in s["ports"]]
        for name, s in services.items()
        if "ports" in s
    }


def test_with_no_env_file_two_workers_and_two_nodes_serve_the_default_model(compose):
    services = compose.config()["services"]
    assert published(services) == {"gateway": [("127.0.0.1", "8000")]}
    for name in ("worker", "node"):
        assert services[name]["environment"]["PETALGATE_MODEL"] == DEFAULT_MODEL
        assert services[name]["deploy"]["replicas"] == 2
    assert set(published(compose.config("--profile=monitoring")["services"])) == {"gateway", "grafana"}


def test_the_postgres_profile_puts_two_gateways_behind_a_proxy_and_holds_no_password(compose):
    services = compose.config("--profile=postgres")["services"]
    assert published(services) == {"gateway": [("127.0.0.1", "8000")], "proxy": [("127.0.0.1", "8080")]}
    assert services["gateways"]["deploy"]["replicas"] == 2

    def needed(name):
        return {name}.union(*map(needed, services[name].get("depends_on", ())))

    assert needed("proxy") == services.keys() - {"gateway"}
    environment = services["gateways"]["environment"]
    assert environment.items() > services["gateway"]["environment"].items()
    url = urlsplit(GatewaySettings(database=environment["PETALGATE_DATABASE"]).database)
    postgres = services["postgres"]["environment"]
    assert (url.hostname, url.username, url.password) == ("postgres", postgres["POSTGRES_USER"], None)
    assert "POSTGRES_PASSWORD" not in postgres
    readers = {
        name
        for name, service in services.items()
        if any(volume["source"] == "postgres-password" for volume in service["volumes"])
    }
    assert readers == {"secrets", "postgres", "postgres-admin-key", "gateways"}


def test_the_env_file_cuts_the_model_and_sets_the_grace(compose):
    compose.set(PETALGATE_PARTS=3, PETALGATE_GRACE=60)
    node = compose.config()["services"]["node"]
    assert (node["deploy"]["replicas"], node["stop_grace_period"]) == (3, "1m10s")
    assert (node["environment"]["PETALGATE_PARTS"], node["environment"]["PETALGATE_GRACE"]) == ("3", "60")


def test_the_gpu_override_moves_the_workers_and_the_nodes_alone(compose):
    before = compose.config()["services"]
    after = compose.config("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")["services"]
    assert {name for name in after if after[name] != before[name]} == {"worker", "node"}
    for name in ("worker", "node"):
        assert after[name]["build"] == before[name]["build"] | {"args": {"TORCH": "cuda"}}
        own = {"PETALGATE_PARTS": "1", "PETALGATE_KV_MEMORY": ""} if name == "node" else {}
        assert after[name]["environment"] == before[name]["environment"] | {"PETALGATE_DEVICE": "cuda"} | own
        assert after[name]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
        assert after[name]["deploy"]["replicas"] == 1
    compose.set(NODES="3", TORCH="cu126")
    node = compose.config("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")["services"]["node"]
    shared = [node["environment"][f"PETALGATE_{name}"] for name in ("PARTS", "KV_MEMORY")]
    assert (shared, node["deploy"]["replicas"], node["build"]["args"]) == (["3", "2G"], 3, {"TORCH": "cu126"})


def test_every_line_of_the_example_is_read_by_something(compose):
    compose.set(**EXAMPLE)
    services = compose.config()["services"]
    assert {"grafana", "prometheus"} < set(services)
    files = "".join(path.read_text() for path in ROOT.glob("docker-compose*.yml"))
    kinds = (GatewaySettings, NodeSettings, WorkerSettings)
    options = {f"PETALGATE_{key.upper()}" for kind in kinds for key in kind.model_fields}
    for name in {name for service in services.values() for name in service.get("environment", ())}:
        if name.startswith("PETALGATE_"):
            assert name in options
        else:
            assert (
                name in ("HF_TOKEN", "XDG_RUNTIME_DIR", "COMPOSE_FILE", "COMPOSE_PROFILES")
                or name.startswith("OTEL_")
                or f"${{{name}:-" in files
            )
