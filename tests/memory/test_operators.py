"""Which operators may be called again."""

import pytest
import torch

from observatory.compat import dispatch
from observatory.core.patching import Patches
from observatory.memory import operators

pytestmark = pytest.mark.newest_only


def test_each_operator_that_is_intercepted_is_classified():
    names = filter(dispatch._is_intercepted, torch._C._dispatch_get_all_op_names())
    kinds = {name.removeprefix("aten::"): operators._kind_of(name) for name in names}
    assert all(kinds[name].is_repeatable for name in ("mm", "add_.Tensor", "native_dropout", "silu_backward", "copy_"))
    half_done = ("_foreach_mul_.Scalar", "_fused_adamw_", "native_batch_norm", "scatter_reduce_.two")
    assert not any(kinds[name].is_repeatable for name in half_done)
    assert (kinds["c10d::allreduce_"].is_collective, "detach" in kinds) == (True, False)


def test_fake_tensors_and_numbers_that_autograd_has_wrapped_pass():
    with Patches() as patches:
        assert operators.Interceptor(torch.device("cpu"), None, lambda: None).turn_on(patches)
        exported = torch.export.export(torch.nn.Tanh(), (torch.ones(2),))
        doubled = torch.ones(2, requires_grad=True) * 2.5
        assert doubled.grad_fn._saved_other.clone().item() == 2.5
    assert torch.equal(exported.module()(doubled), doubled.tanh())


def test_tensors_that_were_computed_meanwhile_can_be_swapped():
    with Patches() as patches:
        assert operators.Interceptor(torch.device("cpu"), None, lambda: None).turn_on(patches)
        first, second = torch.ones(2) * 2, torch.ones(1) * 3
        torch.utils.swap_tensors(first, t2=second)
    assert (first.tolist(), second.tolist()) == ([3], [2, 2])
