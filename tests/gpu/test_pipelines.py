"""A pipeline on the real device gives its right output, however little of the device it gets."""

import diffusers
import pytest
import torch

from observatory import watch
from tests.gpu.sizes import DEVICE, gpu, limit, size
from tests.support import processes
from tests.support.pipelines import PIPELINES, generate, image_pipeline
from tests.support.toys import findings, report

pytestmark = pytest.mark.gpu


def large():
    pipe = image_pipeline()
    widths = size((512, 1024), (64, 128))
    pipe.unet = diffusers.UNet2DConditionModel.from_config(pipe.unet.config, block_out_channels=widths).eval()
    return pipe


@pytest.mark.parametrize("build", PIPELINES)
def test_a_healthy_call_is_untouched_and_measured(build):
    assert torch.equal(generate(build().to(DEVICE), DEVICE), generate(watch(build().to(DEVICE)), DEVICE))
    assert (report()["steps"], report()["findings"]) == (3, [])
    assert all(use["seconds"] > 0 and use["peak"] > 0 for use in report()["components"].values())


def difference_on_a_small_device(share):
    torch.use_deterministic_algorithms(True)
    right = generate(large().to(DEVICE), DEVICE)
    limit(share * gpu.max_memory_allocated())
    return (generate(watch(large()).to(DEVICE), DEVICE) - right).abs().max().item()


@pytest.mark.parametrize("share", [0.9, 0.8, 0.4])
def test_a_pipeline_larger_than_the_device_gives_the_same_image_or_names_the_change_of_kernel(share):
    difference = processes.apart(difference_on_a_small_device, share)
    assert difference < 1e-2 if findings("kernel-changed") else difference == 0
    assert all(
        found["evidence"]["exact"] == (not findings("kernel-changed")) for found in findings("offload-fallback")[-1:]
    )


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.cuda_only
def test_group_offload_on_a_second_stream_is_counted(tmp_path, on_disk):
    right, pipe = generate(image_pipeline().to(DEVICE), DEVICE), watch(image_pipeline().to(DEVICE))
    folder = str(tmp_path / "disk") if on_disk else None
    pipe.unet.enable_group_offload(DEVICE, offload_type="leaf_level", use_stream=True, offload_to_disk_path=folder)
    assert torch.equal(generate(pipe, DEVICE), right)
    moved = sum(way["bytes"] for way in report()["transfers"] if way["direction"] == "onload")
    assert moved >= 3 * sum(weight.nbytes for weight in pipe.unet.parameters())


def test_a_retry_draws_the_same_noise_from_a_cuda_generator():
    def image(pipe, failures):
        def fail(pipe, index, timestep, tensors):
            if index == 1 and failures:
                torch.empty(failures.pop(), device=DEVICE)
            return tensors

        pipe.scheduler = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
        generator = torch.Generator(DEVICE).manual_seed(1)
        return generate(pipe.to(DEVICE), DEVICE, generator=generator, callback_on_step_end=fail)

    assert torch.equal(image(watch(image_pipeline()), [1 << 40]), image(image_pipeline(), []))
    assert len(findings("oom-recovered")) == 1
