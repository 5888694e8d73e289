"""What fits without Observatory fits with it, on the device, with no remedy."""

import pytest
import torch
from torch import nn

from tests.device.memory.test_recovery import DEVICE, only, remedies
from tests.support import simdev
from tests.support.toys import (
    MIB,
    AfterStep,
    distance,
    finding,
    findings,
    llama,
    rows,
    text,
    trained,
    weights,
)


class Queue(nn.Module):
    """As MoCo's. `spoil(model, loss)` comes after the write."""

    def __init__(self, length=4096, spoil=None):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.spoil = nn.Linear(1, 256), spoil
        self.register_buffer("queue", torch.randn(length, 256))

    def forward(self, x, labels=None):
        query = self.encoder(x / 100)
        loss = (query @ self.queue.clone().T).logsumexp(1).mean()
        self.queue[: len(x)] += query.detach()
        return {"loss": self.spoil(self, loss) if self.spoil else loss}


def with_a_spare_head():
    model = llama(1)
    model.spare = nn.Linear(1024, 1024)
    return model


def mostly_frozen():
    model = llama(2, 512).requires_grad_(False)
    model.model.norm.requires_grad_(True)
    return model


def one_large_weight():
    torch.manual_seed(0)
    model = Queue(1)
    model.encoder = nn.Sequential(nn.Linear(1, 4096), nn.Linear(4096, 256))
    return model


@pytest.mark.parametrize(
    ("model", "data", "options"),
    [
        (Queue, rows(8), {}),
        (Queue, rows(8), {"accumulate": 2, "optim": "adamw_torch_fused"}),
        (mostly_frozen, text(4, 8), {}),
        (with_a_spare_head, text(4, 8), {}),
        (one_large_weight, rows(8), {"optim": "adamw_torch"}),
        (one_large_weight, rows(8), {"optim": "rmsprop"}),
    ],
)
def test_a_run_that_nearly_fills_the_device_stays_on_it(model, data, options):
    def run(ours):
        built = trained(model(), data, batch=1, max_steps=4, ours=ours, **options)
        assert not any(weight.is_cpu for weight in built.model.parameters())
        return weights(built)

    right = run(False)
    simdev.reset(1.02 * torch.accelerator.max_memory_reserved())
    assert (distance(run(True), right), findings("oom-recovered"), findings("offload-fallback")) == (0, [], [])


def test_a_buffer_that_is_copied_to_the_host_is_put_back_for_a_replay():
    def fail_once(model, loss):
        if armed:
            simdev.fail_allocation(armed.pop())
        return loss

    armed = []
    right = weights(trained(Queue(spoil=fail_once), rows(8), ours=False))
    simdev.reset(16 * MIB)
    armed.append(1)
    assert distance(trained(Queue(spoil=fail_once), rows(8)), right) == 0
    assert finding("oom-recovered")["evidence"]["exact"]


def test_a_large_buffer_costs_no_wait_after_the_first_steps():
    def waits(ours):
        seen = []
        count = AfterStep(lambda *_: seen.append(simdev.waits()))
        trained(Queue(), rows(16), count, ours=ours, optim="adamw_torch_fused")
        return seen[-1] - seen[3]

    simdev.reset(16 * MIB)
    assert waits(True) == waits(False)


def test_copies_on_the_device_make_way_where_they_are_what_does_not_fit():
    def fill(model, loss):
        torch.accelerator.empty_cache()
        torch.empty(63 * MIB + MIB // 4, dtype=torch.uint8, device=DEVICE)
        return loss

    right = weights(trained(Queue(256, fill), rows(8), ours=False))
    simdev.reset(torch.accelerator.max_memory_reserved() + MIB // 16)
    assert distance(trained(Queue(256, fill), rows(8), ours=only()), right) == 0
    assert (remedies(), len(findings("oom-recovered"))) == (["reclaim"], 1)


def test_gradients_that_do_not_fit_are_streamed_without_the_rungs_for_activations():
    right = weights(trained(llama(8, 128), text(4, 8), ours=False))
    simdev.reset(8 * MIB)
    assert distance(trained(llama(8, 128), text(4, 8)), right) == 0
    assert remedies() == ["offload-optimizer", "offload-weights"]


def test_a_device_with_room_in_pieces_is_called_fragmented():
    def ask_for_a_block(model, loss):
        torch.empty(16 * MIB, dtype=torch.uint8, device=DEVICE)
        return loss

    simdev.reset(64 * MIB)
    torch.empty(60 * MIB, dtype=torch.uint8, device=DEVICE)
    pieces = [torch.empty(3 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(20)][::2]
    with pytest.raises(torch.OutOfMemoryError):
        trained(Queue(2, ask_for_a_block), rows(8), ours=only())
    assert (finding("oom-fatal")["evidence"]["fragmented"], len(pieces)) == (True, 10)
