"""The metrics, the alerts and the dashboard. test_compose.py also asks a real Prometheus each query."""

import re

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.compose.engines import run, tool
from tests.compose.queries import ALERT_QUERIES, DASHBOARD, PANEL_QUERIES, RULES
from tests.support.processes import ROOT

PROMETHEUS_OWN = {"up", "ALERTS"}
# One value a minute, in promtool's notation.
WELL = {
    "up": "1x40",
    "petalgate_model_ready": "1x40",
    "petalgate_generations_total": "0+100x40",
    "petalgate_generation_failures_total": "0+4x40",
    "petalgate_moves_total": "0x40",
    "petalgate_reroutes_total": "0x30 32x10",
    "petalgate_queue_wait_seconds_bucket 10": "0+96x40",
    "petalgate_queue_wait_seconds_bucket 25": "0+100x40",
    "petalgate_queue_wait_seconds_bucket +Inf": "0+100x40",
    "petalgate_node_kv_used_tokens": "89x40",
    "petalgate_node_kv_capacity_tokens": "100x40",
}
TROUBLES = [
    (None, {}),
    ("PetalgateDown", {"up": "0x40"}),
    ("PetalgateNoWorker", {"petalgate_model_ready": "stale"}),
    ("PetalgateModelUnavailable", {"petalgate_model_ready": "0x40"}),
    ("PetalgateGenerationsFailing", {"petalgate_generation_failures_total": "0+6x40"}),
    ("PetalgateLosingMembers", {"petalgate_moves_total": "0+1x40"}),
    ("PetalgateLosingMembers", {"petalgate_reroutes_total": "0+1x40"}),
    ("PetalgateQueueSlow", {"petalgate_queue_wait_seconds_bucket 10": "0+94x40"}),
    ("PetalgateKvCacheFull", {"petalgate_node_kv_used_tokens": "91x40"}),
]


def metrics_in(query):
    """Every word that is not a label, a function or an operator."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|on) \(.*?\)", "", query)
    return set(re.findall(r"\b[A-Za-z_]\w*\b(?!\s*\()", bare)) - {"and", "or", "unless"}


def test_promtool_accepts_the_metrics_and_every_query_names_some_of_them(gateway, worker):
    stream = gateway.stream(prompt="a")
    worker.next_call().finish("b")
    assert stream.read().done
    text = gateway.http.get("/metrics").text
    run(tool("promtool"), "check", "metrics", input=text)

    names = {sample.name for family in text_string_to_metric_families(text) for sample in family.samples}
    for query in [*PANEL_QUERIES, *ALERT_QUERIES.values()]:
        assert set() < metrics_in(query) <= names | PROMETHEUS_OWN, query


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    assert {alert for alert, _ in TROUBLES} == {None, *ALERT_QUERIES}

    def series(key, values):
        name, _, bucket = key.partition(" ")
        return {
            "series": f'{name}{{job="petalgate", instance="i", model="m", le="{bucket}"}}',
            "values": values,
        }

    tests = [
        {
            "interval": "1m",
            "input_series": [series(*item) for item in (WELL | changes).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "40m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, changes in TROUBLES
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    run(tool("promtool"), "check", "rules", RULES)
    run(tool("promtool"), "test", "rules", tmp_path / "tests.yml")


def test_every_panel_reads_the_provisioned_source():
    sources = yaml.safe_load((ROOT / "docker/grafana/provisioning/datasources/prometheus.yml").read_text())
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {sources["datasources"][0]["uid"]}
