"""An unedited script under `observatory run`, on a device that is too small for it."""

import runpy
import sys

import pytest
from safetensors.torch import load_file

from tests.support.cli import ROOT, observatory
from tests.support.processes import on_ranks
from tests.support.toys import RELEASE, distance, llama, report

SCRIPT = ROOT / "tests/support/script.py"
NEEDS_CUDA = pytest.mark.skipif(RELEASE == (4, 51), reason="under torchrun it takes device_map for tensor parallelism")


def stock(*arguments):
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(SCRIPT)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=NEEDS_CUDA)])
def test_it_loads_and_trains_to_the_weights_of_a_larger_device(tmp_path, ranks):
    llama(8, 128).save_pretrained(tmp_path / "model")
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"] if ranks == 2 else []
    on_ranks(stock, tmp_path / "model", tmp_path / "right", "cpu", *["--ranks"] * (ranks - 1), world=ranks)
    observatory("run", *launcher, SCRIPT, tmp_path / "model", tmp_path / "got", 4, "--auto", *["--ranks"] * (ranks - 1))
    right, got = (load_file(tmp_path / name / "model.safetensors") for name in ("right", "got"))
    assert distance(got, right) < 1e-6 < distance(got, load_file(tmp_path / "model/model.safetensors"))
    summary = report()
    codes = {found["code"] for found in summary["findings"]}
    assert (summary["status"], summary["steps"], summary["samples"], len(summary["ranks"])) == ("finished", 3, 6, ranks)
    assert ("offload-fallback" in codes, "warmup-failed" in codes, "probe-failed" in codes) == (
        True,
        RELEASE > (4, 49),
        False,
    )
    assert {move["kind"] for move in summary["moves"]} >= {"load", "dispatch"}


@pytest.mark.newest_only
def test_streamed_ranks_stop_when_a_fault_ends_the_averaging_of_their_gradients(tmp_path):
    llama(8, 128).save_pretrained(tmp_path / "model")
    (faulty := tmp_path / "faulty.py").write_text(
        "import runpy\nfrom observatory.engine.steps import Steps\n"
        f"Steps.end_step = None\nrunpy.run_path({str(SCRIPT)!r})\n"
    )
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = observatory("run", *launcher, faulty, tmp_path / "model", tmp_path / "got", 4, "--auto", "--ranks", code=1)
    assert "the ranks would train apart" in done.stderr
