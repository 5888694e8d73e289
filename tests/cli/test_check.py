"""`observatory check` runs the first steps of a real script, says what would go wrong, and leaves all as it was."""

import os
import pickle
import sys

import pytest

from tests.support.cli import observatory
from tests.support.servers import Collector

pytestmark = pytest.mark.newest_only

PLAIN = """
import atexit, os, shutil, sys, torch
atexit.register(lambda: print("at exit"))
open("log.txt", "w").write("a new log")
torch.manual_seed(1)
model = torch.nn.Linear(32, 32).to({dtype})
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
try:
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn({rows}, 32, dtype={dtype})), 1):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step", step)
        if step == 3:
            {at_step_3}
finally:
    torch.save(model.state_dict(), "checkpoint-1/model.pt")
    print("saved")
"""
TRAINER = """
import peft, transformers
from tests.support.toys import bert, classified, trained
model = transformers.BertForSequenceClassification.from_pretrained("base")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
options = dict(save_steps=1, save_total_limit=1, push_to_hub=True, learning_rate=1e-6, warmup_steps=100)
trained(model, classified(400), out=".", ours=False, metric_for_best_model="wer", **options).save_model()
"""
RANKS = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1000):
    model.module(torch.randn(2, 4) + torch.distributed.get_rank()).square().mean().backward()
    optimizer.step()
torch.save(model.state_dict(), "checkpoint-1/model.pt")
"""


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def checked(folder, script, *command, code):
    """What it prints, in a folder with an earlier run's files."""
    (folder / "checkpoint-1").mkdir(exist_ok=True)
    for name, text in {"train.py": script, "log.txt": "an old log", "checkpoint-1/model.pt": "old weights"}.items():
        (folder / name).write_text(text)
    before = files_in(folder)
    os.environ.update(HF_HUB_OFFLINE="1")
    printed = observatory("check", *(command or ["train.py"]), cwd=folder, code=code).stdout
    assert files_in(folder) == before
    assert "at exit" not in printed and "saved" not in printed.splitlines()
    return " ".join(printed.split())


def plain(at_step_3="pass", dtype="torch.float32", rows=500):
    return PLAIN.format(at_step_3=at_step_3, dtype=dtype, rows=rows)


def test_a_healthy_script_is_ended_after_its_steps_and_so_is_the_shell_around_it(tmp_path):
    shell = f'"{sys.executable}" train.py; echo saved > upload'
    printed = checked(tmp_path, plain('open("metrics.csv", "a")'), "--steps", "5", "sh", "-c", shell, code=0)
    assert "step 4 Observatory check: No warning in 5 steps." in printed
    assert "at its peak" in printed and "duration" not in printed  # a hand-written loop does not tell its length


def test_a_warning_is_printed_and_fails_the_command(tmp_path):
    assert "1 warning (updates-lost) in 20 steps" in checked(tmp_path, plain(dtype="torch.bfloat16"), code=1)


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("shutil.rmtree('checkpoint-1')", 0, "about to delete or replace"),
        (
            "os.mkdir('new'); import safetensors.torch as s; s.save_file(model.state_dict(), 'new/a')",
            0,
            "about to save",
        ),
        ("import huggingface_hub as hub; hub.upload_folder(repo_id='a/b', folder_path='.')", 0, "about to upload"),
        ("sys.exit(3)", 1, "failed after 3 steps"),
        ("exit(3)", 1, "failed after 3 steps"),
        ("raise KeyError('secret')", 1, "failed after 3 steps: it raised KeyError at train.py:15."),
    ],
    ids=["rotates", "saves", "uploads", "exits", "quits", "crashes"],
)
def test_a_script_is_ended_before_it_changes_anything(line, code, said, tmp_path):
    printed = checked(tmp_path, plain(line), code=code)
    assert said in printed and "step 4" not in printed and "secret" not in printed


@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        ("print('nothing')", 2, "not checked: it never trained"),
        ("import atexit; atexit.register(print, 'at exit'); 1 / 0", 1, "it raised ZeroDivisionError"),
        ("raise SystemExit(3)", 1, "it exited with 3"),
        ("import os; os.remove('log.txt')", 2, "before it trained, since it was about to delete"),
    ],
)
def test_a_script_that_never_trains_is_not_called_fine(script, code, said, tmp_path):
    assert said in checked(tmp_path, script, code=code)


@pytest.mark.parametrize(
    "script",
    [
        "import pathlib; (file := pathlib.Path('checkpoint-1/model.pt')).touch(); file.write_text('new')",
        "with open('log.txt', 'r+') as log: assert log.read() == 'an old log'; log.write('!')",
        "open('log.txt', 'a').close(); assert open('log.txt').read() == 'an old log'",
        "import os; os.environ['HF_HOME'] = '.'; open('checkpoint-1/model.pt', 'w')",
        "open('.cache/runs/model.pt', 'w')",
        "import tempfile, os\nwith tempfile.TemporaryDirectory(dir='.') as own: os.system(f'echo > {own}/a')",
        "import tempfile; tempfile.NamedTemporaryFile(dir='.').close()",
    ],
    ids=["touched", "r+", "appended", "in HF_HOME", "in .cache", "own folder", "own file"],
)
def test_files_are_kept_however_they_are_written_and_the_script_goes_on(script, tmp_path):
    (tmp_path / ".cache/runs").mkdir(parents=True)
    (tmp_path / ".cache/runs/model.pt").write_text("old weights")
    assert "it never trained" in checked(tmp_path, script, code=2)


def test_what_waits_for_a_save_an_evaluation_or_the_warmup_is_said_at_once(tmp_path):
    from transformers import BertForMaskedLM

    from tests.support.toys import bert

    BertForMaskedLM(bert().config).save_pretrained(tmp_path / "base")
    printed = checked(tmp_path, TRAINER, code=1)
    assert "2 warnings" in printed and "weights-not-saved" in printed and "best-metric-reversed" in printed
    assert "in 20 steps" in printed and "for 200 steps" in printed


def test_a_function_that_opens_files_pickles_as_on_stock(tmp_path):
    """`datasets` finds its cache by that."""
    assert str(pickle.dumps(open)) in checked(tmp_path, "import pickle; print(pickle.dumps(open))", code=2)


def test_all_ranks_are_ended_together(tmp_path):
    torchrun = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    printed = checked(tmp_path, RANKS, *torchrun, "--local-addr=127.0.0.1", "train.py", code=1)
    assert "1 warning (ranks-drifted) in 20 steps" in printed


def test_nothing_is_posted_or_exported(tmp_path):
    with Collector() as collector:
        os.environ.update(OBSERVATORY_PUSHGATEWAY_URL=collector.url, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
        script = f"import observatory; observatory.install(webhook_url={collector.url!r})" + plain(
            dtype="torch.bfloat16"
        )
        assert "updates-lost" in checked(tmp_path, script, code=1)
    assert collector.headers == []
