"""Hand-written loops on a device."""

import pytest
import torch
from accelerate.utils import send_to_device
from torch.utils.data import default_collate

from tests.support import simdev
from tests.support.scripts import accelerate_loop, installed, is_finite, spoiled_row, torch_loop
from tests.support.toys import Toy, distance, finding, llama, report, rows, text, warnings, weights

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]
MIB = 1 << 20


def test_a_healthy_loop_is_untouched_and_its_memory_is_measured():
    stock = weights(accelerate_loop(llama(1, 16, dropout=0.1), text(16, 8), accumulate=2))
    with installed():
        assert distance(accelerate_loop(llama(1, 16, dropout=0.1), text(16, 8), accumulate=2), stock) == 0
    assert (warnings(), report()["tokens"], report()["loss"] > 0) == ([], 128, True)
    assert report()["device_memory"]["peak"] > 0


def test_one_bad_batch_is_skipped():
    with installed():
        assert is_finite(accelerate_loop(Toy(spoiled_row(7)), rows(16), shuffle=False))
    assert finding("nonfinite-gradients")["step"] == 4


def test_a_leak_is_named_without_a_last_step():
    kept = []
    simdev.reset(256 * MIB)
    with installed():
        accelerate_loop(
            Toy(), rows(8), epochs=20, after_step=lambda *_: kept.append(torch.ones(MIB // 4, device="npu"))
        )
    assert finding("memory-leak")["evidence"]["bytes_per_step"] == pytest.approx(MIB, rel=0.1)
    assert "the last" not in finding("memory-leak")["message"]


@pytest.mark.parametrize("is_caught", [False, True])
def test_an_error_that_nothing_helps_is_explained(is_caught):
    model = Toy(lambda model, x, loss: loss + x.new_zeros(64 * MIB).sum() if 5 in x else loss)
    simdev.reset(32 * MIB)
    first, second = (installed(), pytest.raises(torch.OutOfMemoryError))[:: 1 if is_caught else -1]
    with first, second:
        accelerate_loop(model, rows(16), shuffle=False)
    assert (report()["status"], finding("oom-fatal")["step"]) == ("failed", 3)
    assert report()["death"]["phase"] == "forward"


def test_a_lazy_layer_raises_no_warning():
    model = Toy()
    model.hidden = torch.nn.Sequential(torch.nn.LazyLinear(4))
    with installed():
        torch_loop(model.to("npu"), rows(8), collate_fn=lambda batch: send_to_device(default_collate(batch), "npu"))
    assert (report()["steps"], warnings()) == (4, [])
