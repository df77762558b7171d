"""The queries of the dashboard and of the alerts."""

import json

import yaml

from tests.support.processes import ROOT

RULES = ROOT / "docker/prometheus/alerts.yml"
DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/petalgate.json").read_text())
PANEL_QUERIES = [
    target["expr"].replace("$__rate_interval", "5m")
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
]
ALERT_QUERIES = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
}
