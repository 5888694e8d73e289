"""Non-finite gradients are traced to a module, and the tracing leaves the run as it is."""

import gc
import math
import weakref

import pytest
import torch
from transformers import Trainer

from observatory.guards.checks import kept_calls
from observatory.guards.checks.nonfinite_origin import NonFiniteOrigin
from tests.support.model_loops import OTHER_LOOPS, adam, in_lightning, installed
from tests.support.processes import DDP, on_ranks
from tests.support.toys import AfterStep, Normed, Toy, distance, finding, findings, llama, pictures, rows, text, trained

UP = "model.layers.1.mlp.up_proj"


def origin():
    evidence = finding("nonfinite-gradients")["evidence"]
    return evidence.get("module"), evidence.get("pass")


def failing_on_a_short_row(spoil):
    model = llama(width=16)
    model.get_submodule(UP).register_forward_hook(lambda _, x, y: spoil(y) if y.shape[1] == 13 else y)
    return model


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("spoil", "options", "phase"),
    [
        (lambda y: y * math.nan, {}, "forward"),
        (lambda y: y + math.inf, {"accumulate": 4}, "forward"),
        (lambda y: y * math.nan, {"gradient_checkpointing": True}, "forward"),
        (lambda y: y + (y * 0).sqrt(), {"accumulate": 4}, "backward"),
        (lambda y: y + (y * 0).sqrt(), {"bf16": True}, "backward"),
    ],
)
def test_the_first_module_is_named(spoil, options, phase):
    trained(failing_on_a_short_row(spoil), text(7, 16) + text(1, 13), batch=1, **options)
    assert origin() == (UP, phase)
    found = finding("nonfinite-gradients")
    assert (UP in found["message"], 7 in found["evidence"]["rows"]) == (True, True)
    assert len(found["evidence"]["rows"]) == options.get("accumulate", 1)


@pytest.mark.newest_only
def test_a_fully_masked_micro_batch_is_not_blamed():
    data = [row | {"labels": torch.full((16,), -100)} for row in text(7, 16)] + text(1, 13)
    model = failing_on_a_short_row(lambda y: y + (y * 0).sqrt())
    model.accepts_loss_kwargs = False
    trained(model, data, batch=1, accumulate=8)
    assert origin() == (UP, "backward")


@pytest.mark.newest_only
def test_a_nan_in_the_data_is_told_from_one_that_a_module_makes():
    data = pictures(6)
    data[3]["x"][0, 0, 0] = math.nan
    trained(Normed(), data)
    assert origin() == ("stem", "forward")
    assert "input was not finite either" in finding("nonfinite-gradients")["message"]


@pytest.mark.newest_only
@pytest.mark.parametrize("is_a_mask", [False, True])
def test_minus_infinity_is_blamed_unless_it_is_a_mask(is_a_mask):
    model = Toy(lambda model, x, loss: loss * (model.mask(x).exp().sum() + 1) * (math.nan if 3 in x else 1))
    model.mask = torch.nn.Identity()
    model.mask.register_forward_hook(lambda _, x, y: torch.full_like(y, -math.inf))
    if not is_a_mask:
        model.hidden.register_forward_hook(lambda _, x, y: y - math.inf if 0.03 in x[0] else y)
    trained(model, rows(6))
    assert origin() == ("Toy" if is_a_mask else "hidden", "forward")


def test_the_tracing_leaves_no_trace(monkeypatch):
    class Counting(Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return super().compute_loss(*args, **kwargs)

    def run():
        model, data = Normed(spoil=lambda model, x: model.sizes.append(len(x)) or x), pictures(16)
        model.sizes, data[5]["x"][0, 0, 0] = [], math.nan
        built = trained(model, data, accumulate=2, kind=Counting)
        return built, (built.calls, model.calls, model.sizes, torch.rand(()).item())

    traced, counts = run()
    assert origin() == ("stem", "forward")
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in traced.model.modules())
    monkeypatch.setattr(NonFiniteOrigin, "_origin", lambda *args: None)
    untraced, right_counts = run()
    assert (distance(traced, untraced), counts) == (0, right_counts)


@pytest.mark.newest_only
@pytest.mark.parametrize("options", [{"ours": {"mode": "watch"}}, {"optim": "sgd"}], ids=["watching", "healthy"])
def test_no_pass_is_run_again_unless_its_update_was_skipped(options):
    calls, factor = [], math.nan if "ours" in options else 1
    trained(Toy(lambda model, x, loss: calls.append(1) or loss * factor), rows(6), **options)
    assert len(calls) == 3


@pytest.mark.newest_only
def test_large_batches_are_traced_without_being_kept(monkeypatch):
    monkeypatch.setattr(kept_calls, "_HOST_BUDGET", 0)
    monkeypatch.setattr(NonFiniteOrigin, "on_step_end", lambda self: None)  # as on a device, which answers late
    batches, alive, data = [], [], pictures(12)
    data[3]["x"][0, 0, 0] = math.nan
    model = Normed(spoil=lambda model, x: batches.append(weakref.ref(x)) or x)
    trained(model, data, AfterStep(lambda step, _: step == 6 and alive.append((gc.collect(), batches[0]())[1])))
    assert (origin(), alive) == (("stem", "forward"), [None])


def with_a_bad_row_on_the_second_rank():
    model, is_second = Toy(), torch.distributed.get_rank() == 1
    spoil = AfterStep(lambda step, _: step == 1 and model.hidden.register_forward_hook(lambda _, x, y: y * math.nan))
    return trained(model, rows(8), *[spoil] * is_second, **DDP).model.seen


@pytest.mark.newest_only
def test_all_ranks_name_the_one_that_had_the_rows():
    seen = on_ranks(with_a_bad_row_on_the_second_rank)
    [found] = findings("nonfinite-gradients")
    evidence = [found["evidence"][name] for name in ("module", "rank", "rows")]
    assert (found["ranks"], evidence) == ([0, 1], ["hidden", 1, seen[1][2:]])


@pytest.mark.newest_only
@pytest.mark.parametrize("loop", OTHER_LOOPS)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_loop_without_micro_batches_is_traced_too(loop, phase):
    def spoil(module, inputs, y):
        model.total += 1  # in place, as a metric does
        return y if inputs[0][0] != 0.04 else y * math.nan if phase == "forward" else y + (y * 0).sqrt()

    model = Toy()
    model.total = torch.zeros(())
    model.hidden.register_forward_hook(spoil)
    loop(model, rows(8), adam())
    assert origin() == ("net.hidden" if loop is in_lightning else "hidden", phase)
    assert (finding("nonfinite-gradients")["evidence"]["rows"], model.seen, model.total) == ([4, 5], [*range(8)], 4)


@pytest.mark.newest_only
def test_of_several_models_the_right_one_is_run_again():
    encoder, decoder, precisions = torch.nn.Linear(1, 3), torch.nn.Sequential(torch.nn.Linear(3, 1)), set()
    decoder[0].register_forward_hook(lambda _, x, y: precisions.add(y.dtype) or (y * math.nan if len(y) == 1 else y))
    with installed():
        optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], 0.1)
        for batch in torch.utils.data.DataLoader(rows(5), batch_size=2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = decoder(encoder(batch["x"])).mean()
            loss.backward()
            optimizer.step()
    assert (origin(), precisions) == (("Sequential.0", "forward"), {torch.bfloat16})
