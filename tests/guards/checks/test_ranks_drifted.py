"""Replicas that part are named. Those that are meant to differ, or that meet again, are not."""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer

from observatory.distributed import ranks
from tests.support.model_loops import adam, installed
from tests.support.processes import DDP, on_ranks
from tests.support.toys import AfterStep, Normed, Toy, finding, findings, pictures, rows, trained, warnings


class Unwrapping(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return model.module(**inputs)["loss"]


def past_the_wrapper(steps, averages_every=None):
    def average(step, control):
        for weight in model.parameters() if averages_every and step % averages_every == 0 else ():
            dist.all_reduce(weight.data.div_(2))

    trained(model := Toy(), rows(4 * steps), AfterStep(average), kind=Unwrapping, **DDP)


@pytest.mark.thinned
@pytest.mark.parametrize("steps", [3, 60])
def test_a_forward_pass_past_the_wrapper_is_named(steps):
    on_ranks(past_the_wrapper, steps)
    assert (warnings(), finding("ranks-drifted")["evidence"]["differing_ranks"]) == (["ranks-drifted"], [1])


@pytest.mark.newest_only
def test_local_sgd_is_not_named():
    on_ranks(past_the_wrapper, 48, 7)
    assert not findings("ranks-drifted")


def with_one_element_changed_on_the_last_rank():
    change = AfterStep(lambda step, _: step == 5 and model.head.weight.data[0, 3].add_(1e-3))
    trained(model := Toy(), rows(6 * 20), *[change] * (dist.get_rank() == 2), **DDP)


@pytest.mark.newest_only
def test_one_element_on_one_rank_is_enough():
    on_ranks(with_one_element_changed_on_the_last_rank, world=3)
    assert finding("ranks-drifted")["evidence"] == {"parameters": ["head.weight"], "differing_ranks": [2]}


def counting_collectives(ours):
    trained(Normed(1, 4), pictures(4 * 5), ours=ours, **DDP)
    return ranks.collectives_so_far()


@pytest.mark.newest_only
def test_batch_norm_has_not_drifted_and_no_collective_is_added():
    assert on_ranks(counting_collectives, False) == on_ranks(counting_collectives, True)
    assert warnings() == []


def in_a_plain_loop(kind):
    model, data = Toy(), rows(4 * 12)
    if kind == "own experts":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["head.weight", "head.bias"])
    if kind == "own models":
        model.head.bias.data += dist.get_rank()
    is_wrapped = kind not in ("no wrapper", "own models")
    with installed():
        wrapped, optimizer = DistributedDataParallel(model) if is_wrapped else model, adam()(model.parameters())
        for batch in (_loader := DataLoader(data, batch_size=2, sampler=DistributedSampler(data))):
            (model if kind == "past the wrapper" else wrapped)(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()
        model.head.bias.data += dist.get_rank()  # as where one rank loads the best weights to export them


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("kind", "is_wrong"),
    [("past the wrapper", True), ("no wrapper", True), ("own experts", False), ("own models", False)],
)
def test_a_plain_loop_is_checked_too(kind, is_wrong):
    on_ranks(in_a_plain_loop, kind)
    assert [found["severity"] for found in findings("ranks-drifted")] == ["warning"] * is_wrong


def beside_a_rank_that(leaves):
    def leave(step, control):
        if step == 4:
            torch.save(None, os.path.join(tempfile.tempdir, "1.result"))
            os._exit(0)

    if not leaves and dist.get_rank():
        model = DistributedDataParallel(Toy())
        return None
    with installed():
        optimizer = adam()((model := DistributedDataParallel(Toy())).parameters())
        for step, batch in enumerate(DataLoader(rows(20), batch_size=2)):
            model.module(**batch)["loss"].backward()
            optimizer.step()
            if dist.get_rank():
                leave(step, None)
    return step


@pytest.mark.newest_only
@pytest.mark.parametrize("leaves", [False, True], ids=["runs without us", "has died"])
def test_no_rank_is_waited_for_without_end(leaves):
    assert (on_ranks(beside_a_rank_that, leaves), warnings()) == ([9, None], [])
