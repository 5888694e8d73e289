"""The committed dashboards, rules and compose file. Grafana and Docker do not run: this is their structure."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from observatory.core.findings import CATALOG as FINDINGS
from observatory.core.metrics import CATALOG
from observatory.dashboards.alerts import ALERTS
from tests.support.cli import ROOT, observatory
from tests.support.programs import program

FOLDER = ROOT / "dashboards"
BOARDS = {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("grafana/*.json"))}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def test_the_committed_files_are_what_the_command_writes(tmp_path):
    observatory("dashboards", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(FOLDER), "run `make docs`"
    (tmp_path / "out/compose.yaml").write_text("mine")
    assert "--force" in observatory("dashboards", tmp_path / "out", code=2).stderr
    assert (tmp_path / "out/compose.yaml").read_text() == "mine"


def test_every_metric_and_code_that_they_name_is_in_a_catalog():
    text = "".join(contents(FOLDER).values())
    named = {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"observatory_\w+", text)}
    assert named <= {metric.name for metric in CATALOG}
    for pattern in "|".join(re.findall(r'code=~\\?"([^"\\]+)', text)).split("|"):
        assert any(re.fullmatch(pattern, code) for code in FINDINGS), pattern


@pytest.mark.parametrize("name", ["overview", "memory", "ranks", "loading"])
def test_a_dashboard_is_complete(name):
    board = BOARDS[name]
    panels = [panel for panel in board["panels"] if panel["type"] != "row"]
    assert [variable["name"] for variable in board["templating"]["list"]] == ["datasource", "run", "rank"]
    assert board["panels"][0]["title"] == "Is it healthy?"
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    for panel in panels:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert all(target["legendFormat"] and "$run" in target["expr"] for target in panel["targets"])
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(cells) == len(set(cells)), "panels overlap"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs 3.11")
@pytest.mark.parametrize("name", BOARDS)
def test_grafanas_own_models_know_every_field(name):
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    def lost(ours, theirs, path=""):
        if isinstance(ours, dict):
            return [p for k, v in ours.items() if v is not None for p in lost(v, (theirs or {}).get(k), f"{path}.{k}")]
        if isinstance(ours, list):
            return [p for pair in zip(ours, theirs or [], strict=True) for p in lost(*pair, path)]
        return [] if ours == theirs else [path]

    register_default_plugins()
    again = json.loads(JSONEncoder().encode(Dashboard.from_json(BOARDS[name])))
    assert set(lost(BOARDS[name], again)) == set()


def test_an_exemplar_leads_to_a_dashboard_which_a_viewer_may_open():
    prometheus, tempo = yaml.safe_load((FOLDER / "provisioning/datasources/observatory.yml").read_text())["datasources"]
    [link], [panel] = prometheus["jsonData"]["exemplarTraceIdDestinations"], BOARDS["trace"]["panels"]
    assert "datasourceUid" not in link, "that opens Explore"
    uid, variable = re.fullmatch(r"/d/(.+)\?var-(\w+)=\$\$\{__value\.raw\}", link["url"]).groups()
    assert uid == BOARDS["trace"]["uid"]
    assert variable in [each["name"] for each in BOARDS["trace"]["templating"]["list"]]
    assert (panel["targets"][0]["query"], panel["datasource"]["type"]) == (f"${{{variable}}}", tempo["type"])


def test_the_compose_file_mounts_what_exists_and_listens_on_loopback():
    compose = yaml.safe_load((FOLDER / "compose.yaml").read_text())
    for service in compose["services"].values():
        assert (service["network_mode"], "ports" in service) == ("host", False)
        for source in (volume.split(":")[0] for volume in service["volumes"]):
            assert (FOLDER / source).exists() if source.startswith(".") else source in compose["volumes"]
    assert set(re.findall(r"\b\d+\.\d+\.\d+\.\d+\b", "".join(contents(FOLDER).values()))) == {"127.0.0.1"}
    subprocess.run([program("promtool"), "check", "config", FOLDER / "prometheus/prometheus.yml"], check=True)


def test_each_alert_fires_on_its_fault_and_on_no_other():
    cases = Path(__file__).with_name("alert_cases.yml")
    done = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r"Observatory\w+", cases.read_text())) == {alert.name for alert in ALERTS}
