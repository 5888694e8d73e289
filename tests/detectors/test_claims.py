"""The verdict claims only what was checked, and says what was corrected."""

import logging
from pathlib import Path

import pytest
import torch

import observatory
from observatory.core.events import Interval, RunInfo
from observatory.core.findings import finding
from observatory.detectors.summary import summarize
from observatory.detectors.totals import RankTotals
from observatory.guards.weights import WeightGuard
from observatory.report.reader import Record
from tests.support.toys import Toy, report, rows, trained, trainer

pytestmark = pytest.mark.newest_only


def test_a_plain_loop_with_nan_weights_is_not_called_healthy(uninstalled):
    observatory.install()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model.weight.data.fill_(float("nan"))
        optimizer.step()
    observatory.uninstall()
    assert model.weight.isnan().all()
    said = "1 error (nonfinite-weights) and 1 warning (parameters-without-gradient)"  # it never calls backward
    assert report()["verdict"].startswith(f"Finished, with {said}. Not checked: loss,")


def test_a_load_is_not_called_healthy(uninstalled):
    observatory.install()
    torch.nn.Linear(1, 1).to("meta")
    observatory.uninstall()
    assert report()["verdict"] == "Finished, with no warning. Not checked: weights."


@pytest.mark.parametrize(
    ("callback", "unchecked"),
    [
        ("TelemetryCallback", ["gradients", "weights", "step count", "memory growth"]),
        ("UpdateGuardCallback", ["step count", "memory growth"]),
        ("ObservatoryCallback", []),
    ],
)
@pytest.mark.parametrize("mode", ["fix", "watch"])
def test_only_the_whole_suite_finds_a_run_healthy(callback, unchecked, mode):
    trained(Toy(), rows(4), getattr(observatory, callback)(mode=mode), ours=False)
    assert (report()["unchecked"], "healthy" in report()["verdict"]) == (unchecked, not unchecked)


@pytest.mark.parametrize(("callback", "unchecked"), [("Telemetry", ["evaluation loss"]), ("Observatory", [])])
def test_an_evaluation_is_healthy_by_its_loss(callback, unchecked):
    trainer(Toy(), rows(4), getattr(observatory, f"{callback}Callback")(), ours=False).evaluate(rows(4))
    assert (report()["kind"], report()["unchecked"]) == ("evaluate", unchecked)


@pytest.mark.breaks_a_part
def test_what_a_failed_part_checks_is_not_checked(monkeypatch):
    monkeypatch.setattr(WeightGuard, "on_train_start", lambda self: 1 / 0)
    trained(Toy(), rows(4))
    assert report()["verdict"] == "Finished, with 1 warning (probe-failed). Not checked: weights."


def test_a_record_with_a_hole_is_not_called_healthy():
    trained(Toy(), rows(4))
    file = Path(report()["path"], "rank-0.jsonl")
    file.write_bytes(file.read_bytes().replace(b'{"step":2', bytes(9)))
    assert report()["verdict"] == "Finished, with no warning. Not checked: the damaged part of the record."


def test_an_older_record_makes_no_claim():
    summary = Record(Path(__file__).parents[1] / "fixtures/format-1/record").summary()
    assert (summary["unchecked"], "does not say what was checked" in summary["verdict"]) == (None, True)


def spoiled_once():
    return Toy(lambda model, x, loss: loss * float("nan") if len(model.seen) == 4 else loss)


@pytest.mark.parametrize(
    ("settings", "told"),
    [({}, "Corrected: nonfinite-"), ({"mode": "watch"}, "Nothing was corrected"), ({"disable": "skip-update"}, "")],
)
def test_the_verdict_says_what_was_corrected(settings, told):
    trained(spoiled_once(), rows(8), ours=settings)
    assert report()["verdict"].partition("). ")[2][:21] == told


def test_findings_come_by_step_and_a_code_may_be_corrected_only_in_part():
    totals = RankTotals(RunInfo("id", "name", "train", 0.0, checks={}))
    for step in range(1, 41):
        totals.add(Interval("step", step, seconds={"forward": 1.0 if step < 13 else 3.0}))
    for step in (12, 28):
        totals.add(finding("nonfinite-gradients", step, "", "", corrected=step == 12))
    summary = summarize([totals])
    assert [found["step"] for found in summary["findings"]] == [12, 13, 28]
    assert "Corrected: nonfinite-gradients (1 of 2)." in summary["verdict"]


@pytest.mark.parametrize("level", [logging.WARNING, logging.ERROR])
def test_a_finding_is_shown_in_full_once(level, capsys, caplog):
    caplog.set_level(level, "observatory")
    trained(spoiled_once(), rows(8))
    summary = capsys.readouterr().err
    assert (summary + caplog.text).count("The gradients were NaN or infinite.") == 1
    assert ("nonfinite-gradients: corrected, see the log" in summary) == (level == logging.WARNING)


@pytest.mark.parametrize(
    "codes", [("nonfinite-loss", "nonfinite-gradients"), ("nonfinite-gradients", "nonfinite-loss")]
)
def test_the_verdict_does_not_depend_on_which_thread_spoke_first(codes):
    totals = RankTotals(RunInfo("id", "name", "train", 0.0, checks={}))
    for code in codes:
        totals.add(finding(code, 12, "", "", corrected=True))
    assert "Corrected: nonfinite-loss, nonfinite-gradients." in summarize([totals])["verdict"]
