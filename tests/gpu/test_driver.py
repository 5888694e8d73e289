"""Contexts, forks and pinned memory, which only the real driver has."""

import os

import pytest
import torch

from observatory.memory.remedies.streaming import Streamer
from observatory.probes.timeline import Timeline
from tests.gpu.sizes import DEVICE, gpu, keep_busy
from tests.support import processes

pytestmark = pytest.mark.gpu


def has_context_on_the_first_device(watched):
    from observatory import unwatch, watch
    from tests.support.pipelines import generate, image_pipeline

    second, pipe = torch.device("cuda", 1), image_pipeline()
    generate((watch(pipe) if watched else pipe).to(second), second)
    unwatch(pipe)
    return torch._C._cuda_hasPrimaryContext(0)


def test_a_pipeline_on_the_second_device_adds_no_context_on_the_first():
    if gpu.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    pytest.importorskip("diffusers")
    stock, ours = (processes.apart(has_context_on_the_first_device, watched) for watched in (False, True))
    assert ours == stock


def test_a_forked_worker_drops_our_events_without_a_cuda_error(capfd):
    timeline = Timeline(DEVICE, 0.0, times_gc=False)
    timeline.enter("forward")
    assert timeline.marks[-1].event is not None
    if (child := os.fork()) == 0:
        timeline.marks.clear()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert "CUDA" not in capfd.readouterr().err


def test_a_write_on_the_host_does_not_reach_an_upload_that_is_queued():
    def fall_behind(*hook_arguments):
        keep_busy(0.2)

    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4)))
    Streamer(model, DEVICE).pin()
    x = torch.ones(256, device=DEVICE)
    with torch.no_grad():
        right = model(x)
        model[0].register_forward_hook(fall_behind)
        output = model(x)
        model[3].weight.zero_()
    assert torch.equal(output, right)
