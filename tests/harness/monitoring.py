"""The dashboard and alert rules that ship, and the pages of metrics that they read."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

FILES = Path(__file__).parents[2] / "k8s" / "monitoring"


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def dashboard_queries():
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]


def alert_rules():
    groups = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def queries():
    return dashboard_queries() + [rule["expr"] for rule in alert_rules()]


def metric_names(query):
    """Every word of a query that is not a label, a range, a function or an operator."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|on|without) \(.*?\)", " ", query)
    words = re.findall(r"\b[a-zA-Z_][\w:]*\b(?!\s*\()", bare)
    return set(words) - {"and", "or", "unless", "offset"}
