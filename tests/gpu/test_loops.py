"""Loops that are written by hand, with Accelerate and without. The oracle is the same loop without Observatory."""

import functools

import pytest
import torch
from accelerate import Accelerator

from tests.gpu.sizes import DEVICE, LENGTH, deep, gpu, limit
from tests.support import scripts
from tests.support.short_of_memory import in_accelerate, in_torch
from tests.support.toys import Toy, distance, finding, report, rows, text, warnings
from tests.support.waits import OPTIMIZERS, is_supported

pytestmark = pytest.mark.gpu
in_each_loop = pytest.mark.parametrize("loop", [in_accelerate, in_torch], ids=["Accelerate", "torch"])


@in_each_loop
@pytest.mark.parametrize("optimizer", ["fused AdamW", "AdamW"])
def test_a_healthy_run_is_untouched_and_measured(loop, optimizer):
    right, got = (loop(deep(), text(64, LENGTH), 16, ours, optimizer=OPTIMIZERS[optimizer]) for ours in (False, {}))
    assert (distance(got, right), report()["steps"], report()["samples"], warnings()) == (0, 4, 64, [])
    assert report()["device_memory"]["peak"] > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_with_accumulation_is_untouched(precision):
    def loop():
        scaler = Accelerator(mixed_precision=precision).scaler
        return scripts.accelerate_loop(deep(), text(16, LENGTH), accumulate=2, scaler=scaler, mixed_precision=precision)

    right = loop()
    with scripts.installed():
        got = loop()
    assert (distance(got, right), report()["steps"], warnings()) == (0, 4, [])


@in_each_loop
@pytest.mark.parametrize("bad_step", [1, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_skipped_step_is_as_if_its_batch_had_not_been(loop, optimizer, bad_step):
    """The fused kernels of CUDA are others than the CPU's. The later steps show the optimizer's state too."""
    if not is_supported(optimizer, DEVICE):
        pytest.skip("this torch lacks that optimizer on this device")
    loop, data = functools.partial(loop, optimizer=OPTIMIZERS[optimizer]), rows(5)
    right = loop(Toy(), data[: bad_step - 1] + data[bad_step:], 1, False)
    data[bad_step - 1]["x"].fill_(torch.nan)
    assert distance(loop(Toy(), data, 1, {}), right) == 0
    assert (finding("nonfinite-gradients")["step"], report()["skipped_steps"]) == (bad_step, 1)


@pytest.mark.parametrize("share", [0.9, 0.6])
def test_a_plain_loop_that_does_not_fit_ends_bit_identical(share):
    """test_memory.py has the same for Accelerate."""
    right = in_torch(deep(), text(96, LENGTH), 16, False)
    limit(share * gpu.max_memory_allocated())
    assert distance(in_torch(deep(), text(96, LENGTH), 16, {}), right) == 0
    assert finding("oom-recovered")["evidence"]["exact"]
