"""Manages a cluster's models as an admin would."""

from tests.support.processes import PETALGATE, wait_for


def listed(gateway):
    return {model["id"]: model for model in gateway.http.get("/admin/models").json()["data"]}


def wait_for_state(gateway, model, state):
    def reached():
        found = listed(gateway).get(str(model))
        return found if found and found["state"] == state else None

    return wait_for(reached, f"{model} to be {state}", 180)


def run_models(launcher, gateway, *words, key=None, status=0):
    """What `petalgate models` prints."""
    options = ["--url", gateway.url, *(["--api-key", key] if key else [])]
    process = launcher.run([PETALGATE, "models", *map(str, words), *options])
    assert process.wait() == status, process.log
    return process.log
