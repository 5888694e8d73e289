"""One rank gets over its errors by itself, also once the others have begun a collective of that step."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.distributed import test_sharded
from tests.support.processes import DDP, on_ranks
from tests.support.refusals import refusing
from tests.support.toys import findings, llama, text, trained, warnings

pytestmark = pytest.mark.newest_only
PLAN = {"accumulate": 2, "max_steps": 3, "optim": "adamw_torch"}


def with_and_without_errors(train):
    """`train(ours)` gives this rank's weights. Returns whether they and the count of collectives are stock's."""

    def run(ours):
        before = dist.group.WORLD._get_sequence_number_for_group()
        with refusing(29) if ours and dist.get_rank() == 1 else contextlib.nullcontext([]) as refused:
            shards = [getattr(weight, "_local_tensor", weight).detach().flatten() for weight in train(ours)]
        return torch.cat(shards), dist.group.WORLD._get_sequence_number_for_group() - before, refused

    dist.barrier()
    (right, *_), (got, collectives, refused) = run(False), run(True)
    return torch.equal(got, right), collectives, set(refused)


def assert_recovered_alone(results):
    (is_right, collectives, _), (is_right_too, own_collectives, refused) = results
    assert (is_right, is_right_too, own_collectives) == (True, True, collectives)
    assert refused > {"mm"}
    assert set(warnings()) == {"oom-recovered"}
    found = [(each["ranks"], each["evidence"]["remedies"][0]) for each in findings("oom-recovered")]
    assert found == [([1], "retry-operator")] * 3


def under_ddp():
    """Each gradient has a bucket of its own, so the first all-reduce begins with the backward pass."""
    options = PLAN | DDP | {"ddp_bucket_cap_mb": 1e-6, "ddp_find_unused_parameters": False}
    return with_and_without_errors(
        lambda ours: trained(llama(2, 16, 0.1), text(32, 8), ours=ours, **options).model.parameters()
    )


def test_under_ddp():
    assert_recovered_alone(on_ranks(under_ddp))


def under_fsdp(folder):
    return with_and_without_errors(
        lambda ours: trained(test_sharded.load(folder), text(32, 8), ours=ours, **PLAN | DDP).model.parameters()
    )


@test_sharded.pytestmark[1]
def test_under_fsdp(tmp_path):
    llama(2, 16, 0.1).save_pretrained(tmp_path / "base")
    assert_recovered_alone(on_ranks(under_fsdp, tmp_path / "base"))
