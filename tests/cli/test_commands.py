"""report, top and compare, on the records of real runs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import observatory as library
from tests.support import processes
from tests.support.browser import Chart, launched, opened
from tests.support.cli import command, observatory
from tests.support.servers import eventually
from tests.support.toys import AWKWARD, AfterStep, Toy, nan_at, report, rows, slowly, trained, trainer

HOSTILE = f"{AWKWARD}\x1b[2J[bold]</title><script>document.body.append('r'+'an')</script><img src=x>"


def on_a_rank(name):
    trained(Toy(nan_at(3)), rows(40), ours={"run_name": name}, **processes.DDP)


def test_the_page_renders_offline_and_a_name_stays_text(tmp_path):
    processes.on_ranks(on_a_rank, HOSTILE)
    observatory("report", "--html", file := tmp_path / "pages é/run 1.html")
    with launched() as browser, opened(browser, file) as page:
        assert page.locator("h1 b").text_content() == HOSTILE
        assert page.locator("#verdict").text_content() == report()["verdict"]
        assert page.locator("img").count() == 0
        assert {"Loss: no finite value", "step 3: nonfinite-loss"} < set(Chart(page, "Loss").at(3))
        assert Chart(page, "Learning rate").at(1)[:2] == ["step 1", "Learning rate: 0.01"]
        assert Chart(page, "Ranks side by side").at(1)[0] == "rank 1"
        assert Chart(page, "Host memory").pixels("#0072b2")


def test_a_name_stays_text_in_the_terminal_and_in_a_notebook():
    trained(Toy(), rows(8), ours={"run_name": HOSTILE})
    folder = os.environ["OBSERVATORY_DIR"]
    for arguments in (["report"], ["top", "--once"], ["compare", folder, folder]):
        printed = observatory(*arguments).stdout
        assert ("\x1b" in printed, "a/b\\né\\x1b[2J[bold]" in printed) == (False, True)
    assert json.loads(observatory("report", "--json").stdout)["name"] == HOSTILE
    inline = library.show()._repr_html_()
    assert (inline.count("<"), "Finished, healthy." in inline) == (2, True)


def wait_at_step_six(file):
    trained(Toy(), rows(20), AfterStep(lambda step, _: step == 6 and eventually(file.exists)))


def test_top_follows_a_live_run_to_its_end(tmp_path):
    _, [process] = processes.start(wait_at_step_six, tmp_path / "go")
    eventually(lambda: any(b'"step"' in file.read_bytes() for file in tmp_path.rglob("rank-0.jsonl")))
    with subprocess.Popen(command("top", "--interval", "100ms"), stdout=subprocess.PIPE, text=True) as top:
        assert any(line.startswith("step 5 of 10") for line in top.stdout)
        (tmp_path / "go").touch()
        rest = top.stdout.read()
    process.join()
    assert (top.returncode, "Finished, healthy." in rest, "step 10 of 10" in rest) == (0, True, True)


def load_then_train(file):
    library.install()
    torch.nn.Linear(1, 1).to("meta")
    eventually(file.exists)
    trained(Toy(), rows(20), ours=False)


def test_top_goes_on_from_a_load_to_the_training(tmp_path):
    _, [process] = processes.start(load_then_train, tmp_path / "go")
    eventually(lambda: any(b'"move"' in file.read_bytes() for file in tmp_path.rglob("rank-0.jsonl")))
    with subprocess.Popen(command("top", "--interval", "100ms"), stdout=subprocess.PIPE, text=True) as top:
        assert top.stdout.readline().startswith("Running")
        (tmp_path / "go").touch()
        rest = top.stdout.read()
    process.join()
    assert (top.returncode, "step 10 of 10" in rest) == (0, True)


def test_compare_is_a_gate_on_the_time_of_the_same_work():
    def run(seconds, **options):
        trained(Toy(slowly(seconds)), rows(24), **options)
        return report()["path"]

    quick, slow, larger_batch = run(0.03), run(0.12), run(0.06, batch=4)
    assert "time in forward" in observatory("compare", quick, slow).stdout
    assert "time per sample grew" in observatory("compare", quick, slow, "--threshold", "50%", code=1).stdout
    observatory("compare", slow, quick, "--threshold", "0.5")
    observatory("compare", f'"{slow}"', quick, "--threshold", "0%")
    observatory("compare", quick, larger_batch, "--threshold", " 50 % ")
    assert "write '5%'" in observatory("compare", quick, slow, "--threshold", "5", code=2).stderr


def test_the_perfetto_trace_has_each_step_with_its_phases_inside(tmp_path):
    trained(Toy(nan_at(3)), rows(20))
    observatory("report", "--perfetto", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    steps, forwards = ([event for event in events if event["name"] == name] for name in ("step", "forward"))
    assert [step["args"]["step"] for step in steps] == list(range(1, 11))
    for step, forward in zip(steps, forwards, strict=True):
        assert step["ts"] <= forward["ts"] < forward["ts"] + forward["dur"] <= step["ts"] + step["dur"]
    assert [event["name"] for event in events if event["ph"] == "i"] == ["nonfinite-loss"]


def test_what_cannot_be_read_gets_one_clear_line(tmp_path):
    assert "does not exist" in observatory("report", tmp_path / "nowhere", code=2).stderr
    assert "No Observatory record under" in observatory("top", tmp_path, code=2).stderr
    trained(Toy(), rows(4))
    file = Path(report()["path"], "rank-0.jsonl")
    assert "a record" in observatory("report", "--html", file, code=2).stderr
    file.write_text(file.read_text().replace('{"format":1', '{"format":2'))
    [line] = observatory("report", code=2).stderr.splitlines()
    assert "has format 2, and this release reads up to 1" in line


def test_an_evaluation_hides_its_training_only_with_more_to_tell():
    built = trained(Toy(), rows(8))
    built.evaluate(rows(2))
    built.predict(rows(2))
    assert report()["kind"] == "train"
    built.model.spoil = lambda model, x, loss: loss * float("nan")
    built.evaluate(rows(2))
    assert report()["kind"] == "evaluate"
    built.train()
    built.evaluate(rows(2))
    assert report()["kind"] == "train"


def test_a_gate_with_nothing_to_compare_does_not_pass():
    trainer(Toy(), rows(2)).evaluate(rows(2))
    folder = report()["path"]
    assert "nothing to compare" in observatory("compare", folder, folder, "--threshold", "5%", code=2).stderr
