"""Fine-tunes distilgpt2 on a simulated device of a quarter of its stock peak."""

import sys
import time

from benchmarks.simulated import simdev

# isort: split
import torch
from transformers import AutoModelForCausalLM

import observatory
from tests.support import toys

STEPS = 4


def run(capacity, ours):
    simdev.reset(capacity)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    options = {"batch": 4, "optim": "adamw_torch_fused", "learning_rate": 1e-4}
    resident = []
    weigh = toys.AfterStep(lambda *_: resident.append(sum(w.nbytes for w in model.parameters() if not w.is_cpu)))
    built, start = toys.trainer(model, toys.text(4 * STEPS, 32), weigh, ours=ours, **options), time.perf_counter()
    built.train()
    return toys.weights(built), time.perf_counter() - start, sum(w.nbytes for w in model.parameters()), resident[-1]


def main():
    right, stock_seconds, weights, _ = run(8 << 30, ours=False)
    peak = torch.accelerator.max_memory_allocated()
    observatory.install()
    got, seconds, _, resident = run(peak / 4, ours=True)
    moved = sum(entry[3] for entry in toys.recorded("step")[-1]["traffic"] if entry[0] != "move")
    # With AdamW's step on the device, what does not stay there of the weights and of the two states must come and go.
    least = 2 * (3 * weights - peak / 4)
    difference = toys.distance(got, right)
    print(f"Stock peak {peak / toys.MIB:.0f} MiB, device {peak / 4 / toys.MIB:.0f} MiB.")
    print(f"Weights {weights / toys.MIB:.0f} MiB, of which {resident / toys.MIB:.0f} MiB stay on the device.")
    print(f"Largest weight difference {difference:g}; {seconds / stock_seconds:.2f} times stock's time.")
    print(
        f"The last step moved {moved / toys.MIB:.0f} MiB, {moved / least:.2f} times the least, {least / toys.MIB:.0f}."
    )
    print("Remedies:", [found["evidence"]["remedy"] for found in toys.findings("remedy-cost")])
    sys.exit(difference != 0)


if __name__ == "__main__":
    main()
