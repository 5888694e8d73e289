"""The checks of the weights on a device, whose answers come late."""

import math

from tests.support import simdev
from tests.support.toys import AfterStep, finding, llama, text, trained

FUSED = {"optim": "adamw_torch_fused"}


def test_lost_updates_are_found_without_a_wait():
    def waits(ours):
        seen = []
        count = AfterStep(lambda *_: seen.append(simdev.waits()))
        trained(llama(1, 32).bfloat16(), text(28, 8), count, ours=ours, learning_rate=1e-5, **FUSED)
        return seen[-1] - seen[2]

    assert waits(False) == waits(True)
    assert finding("updates-lost")["step"] < 14


def test_gradients_that_are_heard_of_a_step_late_are_traced():
    model, name = llama(1, 16), "model.layers.0.mlp.up_proj"
    model.get_submodule(name).register_forward_hook(lambda _, x, y: y * math.nan if y.shape[1] == 13 else y)
    trained(model, text(7, 16) + text(1, 13), batch=1, **FUSED)
    assert [finding("nonfinite-gradients")["evidence"][key] for key in ("module", "rows")] == [name, [7]]
