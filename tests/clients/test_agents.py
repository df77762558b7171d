"""Real coding agents, set up as docs/agents.md says, each read a file, edit it and report."""

import json
import re

import anthropic
import pytest

from petalgate_common.chat_formats.registry import TOOL_FORMATS
from petalgate_common.chat_formats.writing import write_calls
from tests.clients.scripted_model import ScriptedModel, make_model
from tests.support import rpc
from tests.support.processes import ROOT, free_port

MODULES = ROOT / ".venv-clients/node_modules"
MODEL, KEY = "Qwen/Qwen3.5-35B-A3B", "made-up-key-for-this-test"
OLD, NEW = "    return 41\n", "    return 42\n"
REPORT = "The answer is now 42."


@pytest.fixture(scope="module")
def served(module_launch, tmp_path_factory):
    folder, address = make_model(tmp_path_factory.mktemp("model")), f"127.0.0.1:{free_port()}"
    module_launch.role("worker", model=MODEL, model_folder=folder, local=True, addr=address)
    with rpc.connect(address) as stub:
        rpc.wait_ready(stub)
        model = ScriptedModel(stub, folder)
        gateway = module_launch.gateway(worker=model.address, api_key=KEY)
        gateway.wait_whole(workers=1)
        yield gateway, model
        model.server.stop(0)


@pytest.fixture
def project(launch):
    (launch.folder / "project").mkdir()
    (launch.folder / "project/answer.py").write_text(f"def answer():\n{OLD}")
    return launch.folder / "project"


def says(name, **arguments):
    calls = write_calls(TOOL_FORMATS["qwen-xml"], [{"name": name, "arguments": arguments}])
    return f"<think>\nI need {name}.\n</think>\n\n{calls}"


def script(model, *replies):
    model.requests.clear()
    for reply in replies:
        model.replies.put(reply)


def documented(language, gateway):
    (text,) = re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs/agents.md").read_text())
    return text.replace("http://127.0.0.1:8000", gateway.url)


def finish_task(launch, project, model, command, **variables):
    """With an empty environment, and a proxy on a closed port for whatever is not loopback."""
    closed = f"http://127.0.0.1:{free_port()}"
    variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "npm_config_registry"), closed)
    variables |= {
        "NO_PROXY": "127.0.0.1",
        "HOME": launch.folder,
        "PATH": "/usr/bin:/bin",
        "PETALGATE_API_KEY": KEY,
    }
    words = [f"{name}={value}" for name, value in variables.items()]
    process = launch.run(["env", "-i", "-C", project, *words, *command, "Make answer() return 42."])
    assert process.wait(600) == 0, process.log
    assert (REPORT in process.log, (project / "answer.py").read_text()) == (True, f"def answer():\n{NEW}")
    first, second, third = model.requests
    assert all(request["allowed"] for request in model.requests)
    assert ("return 41" in first["prompt"], "return 41" in second["prompt"]) == (False, True)
    # More than the prompt before: its reply, with the reasoning and the call, is rendered as it was written.
    assert second["cached"] > first["tokens"] + 20 > 5000
    assert third["cached"] > second["tokens"] + 20


def test_codex(launch, served, project):
    gateway, model = served
    (launch.folder / ".codex").mkdir()
    quiet = "[analytics]\nenabled = false\n[feedback]\nenabled = false\n[features]\nplugins = false\napps = false\n"
    config = "check_for_update_on_startup = false\n" + documented("toml", gateway) + quiet
    (launch.folder / ".codex/config.toml").write_text(config)
    patch = f"*** Begin Patch\n*** Update File: answer.py\n@@\n-{OLD}+{NEW}*** End Patch"
    edit = says("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND\n")
    script(model, says("exec_command", login=False, cmd="cat answer.py"), edit, REPORT)
    (codex,) = MODULES.glob("@openai/codex-linux-*/vendor/*/bin/codex")
    finish_task(
        launch, project, model, [codex, "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    )


def test_opencode(launch, served, project):
    gateway, model = served
    config = json.loads(documented("json", gateway)) | {"autoupdate": False, "share": "disabled"}
    (project / "opencode.json").write_text(json.dumps(config))
    path = str(project / "answer.py")
    edit = says("edit", newString=NEW, filePath=path, oldString=OLD)
    script(model, says("read", limit=10, filePath=path), edit, REPORT)
    off = (
        f"OPENCODE_DISABLE_{name}"
        for name in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    )
    opencode = min(MODULES.glob("opencode-linux-*/bin/opencode"))
    finish_task(
        launch, project, model, [opencode, "run", "--pure", "--title", "task"], **dict.fromkeys(off, "1")
    )


def test_the_anthropic_sdk_streams_thinking_text_and_a_tool_round_trip(served):
    gateway, model = served
    client = anthropic.Anthropic(base_url=gateway.url, api_key=KEY, _strict_response_validation=True)
    schema = {"type": "object", "properties": {"days": {"type": "integer"}, "city": {"type": "string"}}}
    request = {"model": MODEL, "max_tokens": 32000, "tools": [{"name": "weather", "input_schema": schema}]}
    request |= {"thinking": {"type": "adaptive"}, "messages": [{"role": "user", "content": "Is it raining?"}]}
    script(model, says("weather", city="Oslo", days=1), "It is raining.")
    with client.messages.stream(**request) as stream:
        thought = "".join(event.thinking for event in stream if event.type == "thinking")
        first = stream.get_final_message()
    use = first.content[1]
    assert (thought, use.input, first.stop_reason) == (
        "I need weather.",
        {"city": "Oslo", "days": 1},
        "tool_use",
    )
    assert first.usage.output_tokens_details.thinking_tokens == 8

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "rain"}
    request["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    with client.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == "It is raining."
        usage = stream.get_final_message().usage
    assert usage.cache_read_input_tokens == model.requests[1]["cached"] > model.requests[0]["tokens"] + 20
    assert usage.input_tokens + usage.cache_read_input_tokens == model.requests[1]["tokens"]
