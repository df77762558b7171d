"""`make test-install`: a clean venv outside the checkout gets all that it needs from one pip command."""

import subprocess
import sys

import pytest

from tests.support.gguf import mixed_gguf
from tests.support.processes import ROOT


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


def check_console_and_terminal(gateway, program, launch):
    static = ROOT / "app/petalgate/console/static"
    assert "<title>Petalgate</title>" in gateway.http.get("/").text
    names = [path.relative_to(static) for path in static.rglob("*.*")]
    assert names and all(gateway.http.get(f"/console/{name}").is_success for name in names)
    assert "<em>" in gateway.http.post("/console/markdown", json={"text": "*a*"}).json()["open"]
    launch.run([*program, "status", "--url", gateway.url]).wait_for_log("no worker has connected")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_generates(launch, zoo, tiny, tmp_path, source):
    """The git URL gives the last commit, not the working tree."""
    # Older pips want a host in it.
    url = f"git+{ROOT.as_uri()}".replace("://", "://localhost")
    # With a commit in the URL, pip keeps the wheel that it builds for the second install.
    url += "@" + run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, program = tmp_path / "venv/bin/pip", [tmp_path / "venv/bin/petalgate"]

    run(pip, "install", "--quiet", f"petalgate @ {url}", cwd=tmp_path)
    assert "torch" not in run(pip, "list", cwd=tmp_path)
    gateway = launch.gateway(program=program)
    assert gateway.http.get("/healthz").status_code == 200
    check_console_and_terminal(gateway, program, launch)
    launch.role("up", program=program, model=tiny, port=0, logdir=tmp_path).wait_for_log(
        "needs the worker extra"
    )

    # Only to spare a machine without a GPU the CUDA libraries.
    run("sh", ROOT / "scripts/install_torch.sh", tmp_path / "venv", sys.prefix, cwd=tmp_path)
    run(pip, "install", "--quiet", f"petalgate[worker] @ {url}", cwd=tmp_path)
    run(pip, "check", cwd=tmp_path)
    assert "MIT" in next(tmp_path.glob("venv/**/PETALS-LICENSE")).read_text()
    # No compiler is on PATH, and none has filled the cache.
    bare = {"PATH": str(tmp_path / "venv/bin"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    model = mixed_gguf(zoo) if source == "wheel" else tiny
    swarm = launch.up(program=program, model=model, workers=1, env=bare)
    for purpose in ("attention", "Q4_K") if source == "wheel" else ("attention",):
        assert f"{purpose} uses the" in swarm.process.log
    assert "slower" not in swarm.process.log
    assert swarm.complete(prompt="hi", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
