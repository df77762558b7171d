"""The GPU override's image. It takes about 6 GB, so only `make test-cuda-image` collects this file."""

import pytest

from tests.compose.engines import open_engine, run
from tests.compose.project import Project

LOOK = "import os, torch, petalgate_worker.node, petalgate_worker.worker; print(os.getuid(), bool(torch.version.cuda))"


@pytest.mark.timeout(3600)
def test_it_builds_with_torchs_cuda_libraries():
    with open_engine() as (engine, scratch):
        compose = Project(scratch / "checkout", engine.environment)
        compose.set(COMPOSE_FILE="docker-compose.yml:docker-compose.gpu.yml")
        engine.build(compose, ["node"])
        with engine.running():
            python = ("run", "--rm", "--network=none", "--entrypoint=python", "petalgate-node-cuda")
            assert run(*engine.command, *python, "-c", LOOK).split() == ["10001", "True"]
