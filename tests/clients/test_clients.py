"""`make test-clients`: other people's clients, unchanged, against a real `petalgate up`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.models import SMOL
from tests.support.processes import ROOT

HERE = Path(__file__).parent
CLIENTS = ROOT / ".venv-clients"
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "Oslo"], 0),
    ("Ice is frozen", ["sand", "water", "wood"], 1),
    ("A week has this many days:", ["five", "nine", "seven"], 2),
    ("Bees make", ["honey", "milk", "glass"], 0),
    ("The opposite of hot is", ["loud", "cold", "tall"], 1),
    ("Seventeen times three is", ["forty", "thirty", "fifty-one"], 2),
    ("The chemical symbol of tungsten is", ["T", "W", "Tu"], 1),
    ("The capital of Australia is", ["Sydney", "Canberra", "Perth"], 1),
]


@pytest.fixture(scope="module")
def swarm(module_launch):
    return module_launch.up(model=SMOL, workers=1, nodes=2)


def run(launch, swarm, *command):
    env = {
        "OPENAI_BASE_URL": f"{swarm.url}/v1",
        "OPENAI_API_KEY": "unused",
        "MODEL": SMOL,
        "HF_DATASETS_OFFLINE": "1",
    }
    process = launch.run(command, env)
    assert process.wait(1100) == 0, process.log
    return process.log


@pytest.mark.parametrize("client", ["openai_sdk", "langchain", "pydantic_ai"])
def test_a_python_client(launch, swarm, client):
    assert "passed" in run(launch, swarm, CLIENTS / "bin/python", HERE / "python_clients.py", client)


def test_the_node_sdk_and_a_plain_event_source(launch, swarm):
    (launch.folder / "node_modules").symlink_to(CLIENTS / "node_modules")
    assert "passed" in run(launch, swarm, "node", shutil.copy(HERE / "node_client.mjs", launch.folder))


def test_lm_evaluation_harness_scores_as_with_its_own_back_end(launch, swarm):
    rows = [
        {"question": question, "choices": choices, "answer": answer}
        for question, choices, answer in QUESTIONS
    ]
    (launch.folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(launch.folder / "quiz.jsonl")},
            "cache_dir": str(launch.folder),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (launch.folder / "quiz.yaml").write_text(json.dumps(task))

    def evaluate(back_end, arguments):
        options = ["--model", back_end, "--model_args", arguments, "--device", "cpu", "--tasks", "quiz"]
        options += ["--include_path", ".", "--output_path", back_end, "--log_samples"]
        run(launch, swarm, CLIENTS / "bin/lm_eval", *options)
        results = json.loads(next((launch.folder / back_end).rglob("results_*.json")).read_text())
        samples = next((launch.folder / back_end).rglob("samples_*.jsonl")).read_text().splitlines()
        answers = [answer for sample in samples for answer in json.loads(sample)["filtered_resps"]]
        return results["results"]["quiz"]["acc,none"], [float(a[0]) for a in answers], [a[1] for a in answers]

    score, likelihoods, greedy = evaluate(
        "local-completions", f"model={SMOL},base_url={swarm.url}/v1/completions"
    )
    assert evaluate("hf", f"pretrained={SMOL},dtype=float32") == (
        score,
        pytest.approx(likelihoods, abs=1e-3),
        greedy,
    )
    assert len(likelihoods) == 3 * len(QUESTIONS)


def test_schemathesis_finds_no_5xx(launch, zoo):
    # A short context length keeps the requests that ask for no limit short.
    swarm = launch.up(model=zoo.get("short", max_position_embeddings=96), workers=1, nodes=0)
    options = [
        "--checks",
        "not_a_server_error",
        "--max-examples",
        "60",
        "--seed",
        "1",
        "--request-timeout",
        "120",
    ]
    options += ["--suppress-health-check", "all", "--generation-database", "none"]
    # These would unload the model, and ask the hub for random names.
    options += ["--exclude-path-regex", "^/admin/models"]
    paths = swarm.http.get("/openapi.json").json()["paths"]
    operations = sum(len(methods) for path, methods in paths.items() if not path.startswith("/admin/models"))
    assert f"Tested: {operations}" in run(
        launch, swarm, CLIENTS / "bin/schemathesis", "run", f"{swarm.url}/openapi.json", *options
    )
    assert "Traceback" not in swarm.process.log
