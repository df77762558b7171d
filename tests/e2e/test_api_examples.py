"""Runs the examples of docs/api.md as they are written, and fails if a route of the gateway has none."""

import os
import re
import subprocess
import sys

import pytest
from fastapi.routing import iter_route_contexts
from starlette.routing import compile_path

from petalgate.server.app import create_routes
from tests.support.processes import ROOT

EXAMPLES = re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", (ROOT / "docs/api.md").read_text())
# Each prelude makes its client log "METHOD URL" to standard error. curl also fails on a status of 400 or more.
SHELL_PRELUDE = r"""set -euo pipefail
curl() { command curl -q --silent --show-error --fail-with-body -w '%{stderr}%{method} %{url}\n' "$@"; }
"""
PYTHON_PRELUDE = "import logging; logging.basicConfig(level=logging.INFO)\n"
# Parts of FastAPI's own /docs page.
DOCS_PAGE_ASSETS = ("/docs/oauth2-redirect", "/static-offline-docs")


@pytest.fixture
def cluster(launch, tiny):
    """The tiny model under the name that the examples use. `listen` turns on the routes for joining."""
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    return launch.up(model=model, model_folder=tiny, workers=1, nodes=1, listen="127.0.0.1")


def run_example(cluster, language, source):
    """Returns the method and path of each request that the example made."""
    source = source.replace("http://127.0.0.1:8000", cluster.url)
    source = source.replace("~/.local/share/petalgate/cluster-secret", str(cluster.secret_file))
    assert all(url == cluster.url for url in re.findall(r"https?://[^/\"]+", source)), source
    commands = {
        "sh": ["bash", "-c", SHELL_PRELUDE + source],
        "python": [sys.executable, "-c", PYTHON_PRELUDE + source],
    }
    result = subprocess.run(
        commands[language], env=os.environ | {"no_proxy": "*"}, capture_output=True, text=True, check=False
    )
    report = f"{source}\n{result.stdout[-2000:]}\n{result.stderr}"
    assert result.returncode == 0, report
    # A stream that fails has already sent its 200.
    assert not re.search(r'(?m)^(data: \{"error"|event: (error|response\.failed))', result.stdout), report
    return re.findall(rf"([A-Z]+) {re.escape(cluster.url)}([^?\s]*)", result.stderr)


def test_the_examples_run_and_call_every_route(cluster):
    requests = [request for example in EXAMPLES for request in run_example(cluster, *example)]

    routes = [
        route for route in iter_route_contexts(create_routes().routes) if route.path not in DOCS_PAGE_ASSETS
    ]
    assert "/v1/chat/completions" in {route.path for route in routes}
    without_example = [
        f"{method} {route.path}"
        for route in routes
        for method in route.methods - {"HEAD"}
        if not any(method == called and compile_path(route.path)[0].match(path) for called, path in requests)
    ]
    assert without_example == []
