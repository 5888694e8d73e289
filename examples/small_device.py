"""Runs google/ddpm-cifar10-32 on a device too small for its weights, to the image that a large one gives.

The device is the simulated one of tests/, so this needs a checkout and g++, and no GPU.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support import simdev

device = simdev.install()  # before diffusers is imported

import torch  # noqa: E402
from diffusers import DDPMPipeline  # noqa: E402

import observatory  # noqa: E402


def load():
    return DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")


def draw(pipe):
    return pipe(generator=torch.Generator().manual_seed(0), num_inference_steps=10, output_type="np").images


simdev.reset(capacity=1 << 30)
right = draw(load().to(device))

simdev.reset(capacity=48 << 20)  # the weights take 136 MiB
pipe = observatory.watch(load()).to(device)  # the one line
print(f"The image is that of the large device: {(draw(pipe) == right).all()}")
