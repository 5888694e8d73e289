"""The page in Chromium. `opened` also fails on a script error, a request, and sideways scrolling."""

import json
import math
import random
import re

import pytest

import observatory
from observatory.core.events import ComponentUse, DeviceMemory, Interval, PipelineCall, Plan, RunEnd
from observatory.core.findings import finding
from observatory.report.page import page_of
from observatory.report.reader import Record
from tests.support import cli
from tests.support.browser import DESKTOP, PHONE, Chart, launched, opened
from tests.support.records import attempt, recorded

pytestmark = pytest.mark.newest_only
MARKUP = "</script><!--<script><img src=x onerror=alert(1)>\u2028" + "W" * 60
WARNING, FORWARD = "#c98300", "#0072b2"


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


def training(last=100, scale=1.0, logged="reward"):
    yield Plan(1, last)
    for step in range(1, last + 1):
        numbers = {"loss": scale * step, "learning_rate": step * 1e-6, "grad_norm": math.nan if step == 70 else 2.5}
        own = {"logged": {logged: -step}, "spans": {"scoring": 0.125}}
        memory = DeviceMemory(1 << 20, peak=(2 + step // 50) << 20, capacity=8 << 20)
        yield Interval("step", step, step - 1, {"data": 0.25, "forward": 0.75}, memory=memory, **numbers, **own)
        if step % 20 == 0:
            yield Interval("evaluate", step, step, {}, values={"eval_accuracy": step / 200, "eval_runtime": 1.0})
    yield Interval("predict", last, last, {}, values={"test_f1": 0.75})
    yield finding("loss-spike", 30, "It rose.", "")
    yield RunEnd(last, "finished")


def page_file(*folders):
    (file := folders[0] / "page.html").write_text(page_of(*map(Record, folders)).html, encoding="utf-8")
    return file


def test_each_curve_tells_its_value_and_its_findings(browser, tmp_path):
    with opened(browser, page_file(recorded(tmp_path / "a", training()))) as page:
        assert Chart(page, "Loss").at(60) == ["step 60", "Loss: 60"]
        assert Chart(page, "Loss").at(30) == ["step 30", "Loss: 30", "step 30: loss-spike"]
        assert Chart(page, "Learning rate").at(60) == ["step 60", "Learning rate: 6e-5"]
        assert Chart(page, "Gradient norm").at(70) == ["step 70", "Gradient norm: no finite value"]
        assert Chart(page, "eval_accuracy").at(57) == ["step 60", "eval_accuracy: 0.3"]
        assert Chart(page, "reward").at(60) == ["step 60", "reward: -60"]
        assert Chart(page, "Time in scoring").at(60) == ["step 60", "Time in scoring: 125 ms"]
        assert Chart(page, "Step time by phase").at(60) == ["step 60", "forward: 750 ms", "data: 250 ms"]
        assert {"peak so far: 3 MiB", "limit: 8 MiB"} < set(Chart(page, "Device memory").at(90))
        assert Chart(page, "Step time by phase").pixels(FORWARD) > 10_000
        assert Chart(page, "reward").pixels(WARNING), "the finding is not marked"
        assert "test_f1\n0.75" in page.inner_text("body") and "eval_runtime" not in page.inner_text("body")
        page.mouse.move(0, 0)
        assert Chart(page, "Loss").tip() == []


def test_a_drag_zooms_every_chart_by_step(browser, tmp_path):
    with opened(browser, page_file(recorded(tmp_path / "a", training()))) as page:
        loss, reward = Chart(page, "Loss"), Chart(page, "reward")
        whole = loss.span()
        for undo in (page.get_by_text("Reset zoom").click, loss.area.dblclick):
            loss.drag(40, 60)
            assert loss.span() == reward.span() == pytest.approx([40, 60], abs=1)
            assert 30 < loss.span("y")[0] < loss.span("y")[1] < 70
            assert (reward.at(45), reward.pixels(WARNING)) == (["step 45", "reward: -45"], 0)
            undo()
            assert reward.span() == whole


def test_a_phase_can_be_hidden(browser, tmp_path):
    with opened(browser, page_file(recorded(tmp_path / "a", training()))) as page:
        chart = Chart(page, "Step time by phase")
        chart.holder.get_by_text("data").click()
        assert chart.at(60) == ["step 60", "forward: 750 ms"]
        assert 750 <= chart.span("y")[1] < 1000


def test_a_phone_taps_for_values_and_swipes_to_zoom(browser, tmp_path):
    folder = recorded(tmp_path / "a", training(logged=MARKUP), name=MARKUP)
    with opened(browser, page_file(folder), PHONE) as page:
        chart = Chart(page, "eval_accuracy")
        page.touchscreen.tap(*chart.place(80))
        page.locator("#tip", has_text="eval_accuracy: 0.4").wait_for()
        chart.swipe(20, 80)
        page.get_by_text("Reset zoom").wait_for()
        assert chart.span() == pytest.approx([20, 80], abs=2)


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_runs_are_overlaid_and_their_text_stays_text(browser, tmp_path, device):
    folders = [
        recorded(tmp_path / "a", training(logged=MARKUP), name=MARKUP, arguments={"seed": 1, "tag": MARKUP}),
        recorded(tmp_path / "b", training(50, 2.0), name="b", arguments={"seed": 1, "tag": "plain"}),
        recorded(tmp_path / "c", [], name="c"),
    ]
    cli.observatory("compare", *folders, "--html", file := tmp_path / "all.html")
    with opened(browser, file, device) as page:
        loss = Chart(page, "Loss")
        loss.drag(35, 65)
        assert loss.at(40) == ["step 40", f"A: {MARKUP}: 40", "B: b: 80"]
        assert loss.at(60) == ["step 60", f"A: {MARKUP}: 60"]
        assert page.locator("#arguments th").all_text_contents() == ["", "tag", "A", "B", "C"]
        page.locator("summary").first.click()
        assert page.get_by_text("It rose.").first.is_visible()
        assert page.locator("img").count() == 0
    assert "--html" in cli.observatory("compare", *folders, code=2).stderr


def test_a_resumed_job_is_one_curve_with_the_cost_of_its_restart(browser, tmp_path):
    redone = finding("loss-spike", 13, "It rose.", "")
    recorded(tmp_path / "a", attempt(1, 14, redone, status="killed"))
    with opened(browser, page_file(recorded(tmp_path / "b", attempt(11, 20), started=46.0))) as page:
        loss = Chart(page, "Loss")
        assert (loss.at(5), loss.at(13)) == (["step 5", "Loss: 0.2"], ["step 13", "Loss: 0.846154"])
        assert loss.at(10.5)[-1] == "attempt 2 begins"
        assert [Chart(page, "Step time by phase").at(step)[-1] for step in (5, 15)] == ["forward: 1,000 ms"] * 2
        assert "restart cost 36.0 s" in page.inner_text("dl")
        assert "attempt 1" in page.inner_text("article.superseded")


def test_a_spike_outlasts_thinning_and_can_be_pointed_at(browser, tmp_path):
    steps = (Interval("step", step, loss=9.0 if step == 7777 else 1 + step % 7 / 10) for step in range(1, 10_000))
    with opened(browser, page_file(recorded(tmp_path / "a", steps))) as page:
        assert Chart(page, "Loss").at(7777, down=0.1) == ["step 7,777", "Loss: 9"]


def test_a_pipeline_has_a_bar_for_each_component(browser, tmp_path):
    uses = {"text_encoder": ComponentUse(1, 0.5, None), "unet": ComponentUse(4, 2.0, None)}
    folder = recorded(tmp_path / "a", [PipelineCall("Pipeline", 0.0, 2.5, 4, "ok", uses, ())], kind="pipeline")
    with opened(browser, page_file(folder)) as page:
        assert Chart(page, "Time by component").at(1) == ["component unet", "Time by component: 2 s"]


def test_the_charts_work_in_a_notebooks_frame(browser, tmp_path):
    (file := tmp_path / "notebook.html").write_text(
        observatory.show(recorded(tmp_path / "a", training()))._repr_html_()
    )
    with opened(browser, file) as page:
        assert Chart(page, "Loss", page.frame_locator("iframe")).at(60) == ["step 60", "Loss: 60"]
        assert page.frames[1].evaluate("origin") == "null", "it could reach the notebook"


def test_many_long_curves_share_a_bounded_page_and_keep_their_spikes(tmp_path):
    noise = random.Random(0)

    def events():
        for step in range(1_000_000, 1_002_000):
            logged = {f"n{index}": -1e-7 * noise.random() for index in range(60)}
            yield Interval("step", step, 0.0, {"forward": 1.0}, loss=9.0 if step == 1_000_777 else 1.0, logged=logged)
            yield finding("loss-spike", step, "It rose. " * 100, "")

    text = page_of(*[Record(recorded(tmp_path / "a", events()))] * 3).html
    assert len(text.encode()) < 5_000_000
    loss = json.loads(re.search('type="application/json">(.*?)</script>', text)[1])["charts"][0]["lines"][0]
    assert (1_000_777, 9.0) in zip(loss["x"], loss["y"], strict=True)
