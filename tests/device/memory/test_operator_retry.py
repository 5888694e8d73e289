"""Only the operator that failed runs again, and a run that has no error does not notice."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import observatory
from observatory.compat.dispatch import is_intercepting
from observatory.compat.torch import active_saved_tensors_hooks
from tests.device.memory.test_recovery import DEVICE, decoder, hold, only, roomy, run
from tests.support import simdev
from tests.support.short_of_memory import LOOPS, installed
from tests.support.sweep import sweep_loop
from tests.support.toys import (
    AfterStep,
    Normed,
    Toy,
    distance,
    finding,
    findings,
    llama,
    pictures,
    report,
    rows,
    text,
    trained,
    trainer,
    warnings,
)

pytestmark = pytest.mark.newest_only
RETRY = only("retry-operator", "offload-activations")
SMALL = {"model": lambda: llama(2, 32, 0.1), "data": text(16, 32), "accumulate": 1}


class Checkpointed(Normed):
    """All that it keeps are the inputs of its checkpoints."""

    def forward(self, x, labels=None):
        hidden = self.stem(x)
        for block in self.blocks:
            hidden = checkpoint(lambda x, block=block: x + block[0](x).tanh(), hidden, use_reentrant=False)
        return {"loss": functional.cross_entropy(self.head(hidden.mean((2, 3))), labels)}


def calls_of(module, calls):
    module.register_forward_pre_hook(lambda *_: calls.append(is_intercepting()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bf16": True, "optim": "adamw_torch"},
        {"model": lambda: Normed(8), "data": pictures(64, 16)},
        {"model": lambda: Checkpointed(24, 8), "data": pictures(64, 16)},
    ],
    ids=["decoder", "bf16", "batchnorm", "checkpointed"],
)
def test_a_step_that_does_not_fit_runs_once_and_ends_bit_identical(options):
    def counted():
        calls_of(model := options.get("model", decoder)(), calls)
        return model

    calls, plan = [], options | {"accumulate": 1, "model": counted}
    right, peak = roomy(**plan)
    simdev.reset(0.5 * peak)
    assert (distance(run(ours=RETRY, **plan), right), len(calls)) == (0, 6)
    (found,) = findings("oom-recovered")
    assert (found["evidence"]["remedies"], found["evidence"]["exact"]) == (
        ["retry-operator", "offload-activations"],
        True,
    )


def test_it_is_on_only_while_a_step_is_not_known_to_fit():
    def longer_at_step_6(batch):
        return {name: torch.stack([row[name] for row in batch])[:, : 16 if len(calls) == 4 else 8] for name in batch[0]}

    def crowd(step, _):
        held[:] = hold(0.92 * 64e6) if step == 7 else []

    calls, held, model = [], [], llama(1, 16)
    calls_of(model, calls)
    simdev.reset(64e6)
    trained(model, text(64, 16), AfterStep(crowd), max_steps=10, init={"data_collator": longer_at_step_6})
    assert [step for step, is_on in enumerate(calls, 1) if is_on] == [1, 2, 3, 6, 8]
    assert not is_intercepting()


def test_an_unforeseen_error_is_replayed_once_and_then_retried():
    def shrink(step, _):
        if step == 4:
            calls.clear()

    def counted():
        model = decoder()
        calls_of(model, calls)
        model.register_forward_pre_hook(lambda *_: squeeze() if len(calls) == 1 and squeezes and steps else None)
        return model

    def squeeze():
        torch.accelerator.empty_cache()
        simdev.resize(0.6 * squeezes.pop())

    calls, squeezes, steps = [], [], []
    options = {"model": counted, "accumulate": 1, "max_steps": 6}
    right, peak = roomy(**options)
    squeezes.append(peak)
    armed = AfterStep(lambda step, _: step == 4 and steps.append(step))
    assert (distance(run(AfterStep(shrink), armed, ours=RETRY, **options), right), calls) == (0, [False, True, True])
    (found,) = findings("oom-recovered")
    assert (found["step"], found["evidence"]["remedies"]) == (5, ["offload-activations"])


class Marked(torch.Tensor):
    pass


def unusual(model, x, loss):
    """Under a dispatch mode the first three round differently, and torch.func refuses saved-tensor hooks."""
    torch.manual_seed(0)
    many = (torch.randn(40, 9) / 3 + 1).to(DEVICE) * model.hidden.weight.mean().exp()
    terms = [many.prod(1).sum(), many.cumprod(0).tanh().sum(), torch.linalg.svdvals(many.detach()).sum() * loss]
    terms.append(torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(many).sum())
    terms.append((torch.nn.Parameter(many.detach()) * many.as_subclass(Marked)).sum().as_subclass(torch.Tensor))
    with torch.inference_mode():
        functional.dropout(many, 0.5)
    return loss + sum(terms) / 1000


def test_a_healthy_run_rounds_as_stock_does():
    options = {"model": lambda: Toy(unusual), "data": rows(16), "optim": "sgd", "max_grad_norm": 0}
    right, _ = roomy(**options)
    simdev.reset()
    assert (distance(run(**options), right), warnings()) == (0, [])


def test_the_scripts_own_hooks_and_checkpoints_keep_their_tensors():
    class Own(Normed):
        def forward(self, x, labels=None):
            assert (_get_current_dispatch_mode(), active_saved_tensors_hooks()) == (None, None)
            with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: read.append(1) or box[0]):
                x = x * self.stem.bias.mean().exp()
            return super().forward(checkpoint(torch.tanh, x, use_reentrant=False), labels)

    read, options = [], {"model": lambda: Own(8), "data": pictures(64, 16)}
    right, peak = roomy(**options)
    stocks = len(read)
    simdev.reset(0.6 * peak)
    assert (distance(run(ours=RETRY, **options), right), len(read)) == (0, 2 * stocks)


@pytest.mark.parametrize("is_early", [True, False], ids=["before the error", "after it"])
def test_a_write_to_a_saved_tensor_is_still_an_error(is_early):
    def spoil(model, x, loss):
        saved = (loss * torch.ones(1024, device=DEVICE)).exp()
        total = (saved * 2).tanh().sum()
        saved.detach().mul_(1) if is_early else None
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(4 << 20, dtype=torch.uint8, device=DEVICE)
        saved.detach().mul_(1) if not is_early else None
        return total

    simdev.reset(4 << 20)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained(Toy(spoil), rows(8))
    assert not is_intercepting()


def test_a_function_that_is_compiled_on_the_way_is_compiled_once_and_whole():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs, compiled = [], torch.compile(lambda loss: loss.sin().cos(), backend=backend, fullgraph=True)
    for _ in range(2):
        trained(Toy(lambda model, x, loss: compiled(loss)), rows(16))
    assert (len(graphs), warnings()) == (1, [])


def test_an_evaluation_is_retried_without_running_a_batch_twice():
    calls, model = [], llama(1, 16)
    right = trainer(model, None, ours=False).evaluate(text(4, 8))["eval_loss"]
    calls_of(model, calls)
    model.lm_head.register_forward_pre_hook(lambda *_: simdev.fail_allocation(1))
    assert (trainer(model, None).evaluate(text(4, 8))["eval_loss"], calls) == (right, [True])
    assert finding("oom-recovered")["evidence"]["phase"] == "evaluate"


def test_where_nothing_helps_the_error_is_the_allocators():
    _, peak = roomy(**SMALL)
    simdev.reset(0.2 * peak)
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory") as raised:
        run(ours=RETRY, **SMALL)
    assert (vars(raised.value), findings("oom-recovered"), report()["status"]) == ({}, [], "failed")
    assert not is_intercepting()


@pytest.mark.parametrize("loop", ["Accelerate", "torch", "Lightning"])
def test_a_script_that_cannot_be_replayed_ends_bit_identical(loop):
    train = lambda ours: LOOPS[loop](llama(4, 32, 0.1), text(32, 48), 8, ours)  # noqa: E731
    right = train(False)
    simdev.reset(0.5 * torch.accelerator.max_memory_allocated())
    assert distance(train(RETRY), right) == 0
    assert (finding("oom-recovered")["step"], finding("remedy-cost")["evidence"]["remedy"]) == (
        1,
        "offload-activations",
    )
    assert not is_intercepting()


def test_a_script_without_a_loader_is_covered_at_its_largest_batch_and_in_its_evaluation(uninstalled):
    """Such a loop is known only from its first backward pass on."""
    observatory.install(summary=False)
    calls, model = [], Normed(1, 4).to(DEVICE)
    model.head.register_forward_pre_hook(lambda *_: calls.append(is_intercepting()))
    optimizer = torch.optim.SGD(model.parameters())
    for side in (4, 4, 4, 4, 8, 4):
        model(torch.ones(2, 3, side, side, device=DEVICE), torch.ones(2, device=DEVICE).long())["loss"].backward()
        optimizer.step()
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(pictures(4), 2):
            model(batch["x"].to(DEVICE), batch["labels"].to(DEVICE))
    assert (calls, is_intercepting()) == ([False, True, True, False, True, False, True, False], False)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_sample_of_the_allocations_of_a_step_may_fail_in_each_loop(loop):
    outcomes = sweep_loop(loop, "batchnorm", 2, every=11) + sweep_loop(loop, "decoder", 2, every=59)
    assert outcomes.keys() == {"exact"}


@pytest.mark.parametrize(("step", "is_in_model"), [(2, False), (5, True)])
def test_a_fatal_error_in_a_script_has_its_step_and_its_phase(step, is_in_model):
    def too_much(is_due):
        return torch.empty(1 << 40 if is_due and number == step else 1, device=DEVICE)

    model = Toy(lambda model, x, loss: loss + too_much(is_in_model).numel()).to(DEVICE)
    with pytest.raises(torch.OutOfMemoryError), installed({}):
        optimizer = torch.optim.SGD(model.parameters())
        for number, batch in enumerate(torch.utils.data.DataLoader(rows(12), 2), 1):  # noqa: B007
            loss = model(batch["x"].to(DEVICE), batch["labels"].to(DEVICE))["loss"]
            too_much(not is_in_model)
            loss.backward()
            optimizer.step()
    found = finding("oom-fatal")
    assert (found["step"], found["evidence"]["phase"]) == (step, "forward")
    assert found["evidence"].get("module") == ("Toy" if is_in_model else None)
    assert found["advice"].startswith("No batch size")
    assert ("expected to fit" in found["action"]) == (step == 5)
