"""Which operators may be called again."""

import pytest
import torch

from observatory.compat import dispatch
from observatory.core.patching import Patches
from observatory.memory import operators

pytestmark = pytest.mark.newest_only


def test_each_operator_that_is_intercepted_is_classified():
    assert dispatch.install(operators._kernel)
    schemas = {f"{each.name}.{each.overload_name}".rstrip("."): each for each in torch._C._jit_get_all_schemas()}
    names = [name for name in dispatch._known & set(schemas) if dispatch._is_intercepted(name, schemas[name])]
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


@pytest.mark.parametrize("when", ["before", "between", "within"])
def test_another_librarys_operator_keeps_its_devices_kernel(when):
    def define(now):
        if now == when:
            library.define(f"{when}(Tensor x) -> Tensor")
            library.impl(when, lambda x: x + 1, "CompositeExplicitAutograd")

    library = torch.library.Library("tests", "FRAGMENT")
    interceptor = operators.Interceptor(torch.device("cpu"), None, lambda: None)
    define("before")
    with Patches() as patches:
        assert interceptor.turn_on(patches)
    define("between")
    with Patches() as patches:
        assert interceptor.turn_on(patches)
        define("within")
        operator = getattr(torch.ops.tests, when)
        assert operator(torch.zeros(1)).item() == 1
        library.impl(when, lambda x: x + 2, "CPU")
        assert operator(torch.zeros(1)).item() == 2


@pytest.mark.parametrize(
    "allocate",
    [
        lambda size: torch.zeros(size),
        lambda size: torch.ones(1).expand(size) * 2,
        lambda size: torch.ones(1).new_empty(size),
    ],
    ids=["a factory", "an operator", "a factory with a tensor"],
)
def test_an_operator_that_runs_out_of_memory_is_called_again(allocate):
    errors = []

    def make_room(error):
        errors.append(error)
        return len(errors) < 3

    with Patches() as patches, pytest.raises(RuntimeError, match="can't allocate memory"):
        assert operators.Interceptor(torch.device("cpu"), lambda ends: make_room, lambda: None).turn_on(patches)
        allocate(2**55)
    assert len(errors) == 3
