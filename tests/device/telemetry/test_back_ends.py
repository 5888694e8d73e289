"""What a real driver forbids, as far as the simulated device can count it."""

import gc
import os

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import observatory
from observatory.memory.remedies.streaming import Streamer
from observatory.probes import devices
from observatory.probes.timeline import Timeline
from tests.support import simdev
from tests.support.pipelines import generate, image_pipeline
from tests.support.toys import (
    MIB,
    Toy,
    distance,
    finding,
    findings,
    llama,
    nan_at,
    report,
    rows,
    text,
    trained,
    weights,
)

pytestmark = pytest.mark.usefixtures("uninstalled")
DEVICE = torch.device("npu", 0)


class Pinning(TorchFunctionMode):
    was_asked = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.was_asked |= func is torch.Tensor.pin_memory or bool(kwargs and kwargs.get("pin_memory"))
        return func(*args, **kwargs or {})


@pytest.fixture
def as_metal(monkeypatch):
    """The simulated device is held to the rules of MPS."""
    monkeypatch.setattr(devices, "_METAL", simdev.NAME)


def test_on_metal_a_run_is_measured_without_events(as_metal):
    data = [row | {"attention_mask": (torch.arange(16) < 12).long()} for row in text(8, 16)]
    before = simdev.driver_calls()
    right, after_stock = weights(trained(llama(), data, ours=False)), simdev.driver_calls()
    assert distance(right, trained(llama(), data)) == 0
    assert simdev.driver_calls() - after_stock == after_stock - before
    assert (report()["steps"], report()["tokens"]) == (4, 8 * 12)


def test_on_metal_a_nonfinite_loss_is_still_seen(as_metal):
    trained(Toy(nan_at(2)), rows(8))
    assert finding("nonfinite-loss")["step"] == 2


@pytest.mark.parametrize("is_metal", [False, True])
def test_streamed_weights_are_pinned_except_on_metal(request, is_metal):
    if is_metal:
        request.getfixturevalue("as_metal")
    model = Toy()
    with Pinning() as pinning:
        Streamer(model, DEVICE).pin()
    assert pinning.was_asked != is_metal


def test_a_forked_worker_that_drops_our_events_does_not_call_the_driver():
    timeline = Timeline(DEVICE, 0.0, times_gc=False)
    timeline.enter("forward")
    assert timeline.marks[-1].event.query()
    if (child := os.fork()) == 0:
        before = simdev.driver_calls()
        timeline.marks.clear()
        os._exit(simdev.driver_calls() - before)
    assert os.waitpid(child, 0)[1] == 0


def test_a_pipeline_never_calls_the_driver_from_another_device():
    def fail_once(pipe, index, timestep, tensors):
        if index == 1 and failures:
            simdev.fail_allocation(failures.pop())
        return tensors

    failures, calls, strays = [1], simdev.driver_calls(), simdev.stray_calls()
    simdev.start_threads_on(1)
    pipe = observatory.watch(image_pipeline()).to(DEVICE)
    generate(pipe, DEVICE, callback_on_step_end=fail_once)
    observatory.unwatch(pipe)
    gc.collect()
    assert torch.accelerator.current_device_index() == 1
    assert (report()["steps"], len(findings("oom-recovered"))) == (3, 1)
    assert simdev.driver_calls() > calls
    assert simdev.stray_calls() == strays


class Races(TorchDispatchMode):
    """Counts writes to the source of a non-blocking upload that the host has not waited for."""

    def __init__(self):
        super().__init__()
        self.uploads, self.count = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and args[2:] == (True,):
            self.uploads[args[1].data_ptr()] = simdev.waits()
        elif func._schema.is_mutable and args[0].is_cpu:
            self.count += self.uploads.get(args[0].data_ptr()) == simdev.waits()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("when", ["in forward", "through data", "after forward"])
def test_the_host_writes_to_a_streamed_weight_only_when_its_upload_is_over(when):
    def halve(*hook_arguments):
        (model[1].weight.data if when == "through data" else model[1].weight).mul_(0.5)

    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    Streamer(model, DEVICE)
    x = torch.ones(4, device=DEVICE)
    with torch.no_grad():
        model(x)  # whose order tells what to prefetch
        if when != "after forward":
            model[1].register_forward_hook(halve)
        with Races() as races:
            model(x)
            halve()
    assert model[1].weight.data_ptr() in races.uploads
    assert races.count == 0


def test_weights_are_not_offloaded_to_a_host_that_the_other_ranks_need_too():
    os.environ["LOCAL_WORLD_SIZE"] = str(1 << 20)
    pipe = observatory.watch(image_pipeline())
    simdev.reset(2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        pipe.to(DEVICE)
    assert "the host has" in finding("oom-fatal")["action"]
