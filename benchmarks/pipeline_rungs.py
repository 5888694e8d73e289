"""Peak memory and time of each rung of a pipeline's ladder, on the simulated device, and what watching costs."""

import statistics
import time

from benchmarks.simulated import DEVICE, simdev

# isort: split
import diffusers
import torch

from benchmarks.paired import shown
from observatory import unwatch, watch
from observatory.integrations.diffusers.offload import MODES, Offload
from observatory.memory.gauges import Gauges
from tests.support import toys
from tests.support.pipelines import generate, image_pipeline


def on_rung(rung):
    simdev.reset()
    pipe = image_pipeline()
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    pipe.vae = diffusers.AutoencoderKL(block_out_channels=(32,) * 4, **blocks).eval()  # eightfold, as real ones are
    offload = Offload(Gauges(DEVICE, None, None), lambda: pipe)
    offload.mode = rung if rung in MODES else None
    offload.put_on()
    if rung != "none":
        pipe.vae.enable_slicing()
    seconds = []
    for _ in range(5):
        start, output = time.perf_counter(), generate(pipe, DEVICE, images=4)
        seconds.append(time.perf_counter() - start)
    return torch.accelerator.max_memory_allocated(), statistics.median(seconds), output


class Idle(diffusers.UNet2DModel):
    """A denoiser that does nothing, so that the noise of a real one does not hide what is added."""

    def forward(self, sample, timestep):
        return diffusers.models.unets.unet_2d.UNet2DOutput(sample)


def added_to_a_step():
    """A long call against a short one, which leaves out what a call costs once."""
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    pipe = diffusers.DDIMPipeline(Idle(sample_size=8, **blocks), diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)

    def per_step():
        seconds = []
        for steps in (10, 10, 210):
            start = time.thread_time()
            pipe(num_inference_steps=steps, output_type="np")
            seconds.append(time.thread_time() - start)
        return 1e6 * (seconds[2] - seconds[1]) / 200

    added = []
    for _ in range(60):
        bare = per_step()
        watch(pipe)
        added.append(per_step() - bare)
        unwatch(pipe)
    return added


def main():
    print("| Remedy | Peak | Time | Largest pixel difference |\n|---|---|---|---|")
    results = {rung: on_rung(rung) for rung in ("none", "VAE slicing", *MODES)}
    stock_peak, stock_seconds, right = results["none"]
    for rung, (peak, seconds, output) in results.items():
        figures = f"{peak / toys.MIB:.1f} MiB, {peak / stock_peak:.0%} | {seconds / stock_seconds:.2f}"
        print(f"| {rung} | {figures} | {(output - right).abs().max():.1g} |")
    print(f"Watching adds {shown(added_to_a_step(), '.0f')} µs to a denoising step.")


if __name__ == "__main__":
    main()
