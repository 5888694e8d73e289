"""After the first error a shortfall is covered ahead of time, at a price that fits it."""

import pytest
import torch

from observatory.memory import plan
from tests.device.memory.test_recovery import hold, only, remedies, roomy, run
from tests.support import simdev
from tests.support.toys import AfterStep, distance, finding, findings, llama, report, text

pytestmark = pytest.mark.newest_only
EXACT = only("retry-operator", "offload-activations", "checkpointing")
DEEP = {"model": lambda: llama(6, 32, 0.1), "data": text(64, 48), "accumulate": 1, "max_steps": 6}
TINY = {"model": lambda: llama(4, 16, 0.1), "data": text(64, 48), "accumulate": 1}


def errors():
    return torch.accelerator.memory_stats()["num_ooms"]


def test_a_tenth_too_little_moves_little_and_soon_raises_no_more_errors():
    right, peak = roomy(**DEEP)
    simdev.reset(0.9 * peak)
    seen = []
    assert distance(run(AfterStep(lambda *_: seen.append(errors())), ours=EXACT, **DEEP), right) == 0
    assert 0.1 * peak <= finding("remedy-cost")["evidence"]["saved_bytes"] <= 0.2 * peak
    assert (seen[-1] - seen[0] <= 1, len(findings("oom-recovered"))) == (True, 1)  # fragmentation may cause one


def test_a_shorter_batch_that_fits_moves_nothing():
    def shorter_from_step_4(batch):
        fetched.append(1)
        length = 48 if len(fetched) <= 3 else 16
        return {name: torch.stack([row[name] for row in batch])[:, -length:] for name in batch[0]}

    def moved(steps):
        fetched.clear()
        simdev.reset(0.8 * peak)
        run(**DEEP | {"max_steps": steps, "init": {"data_collator": shorter_from_step_4}})
        return report()["transfers"]

    fetched, (_, peak) = [], roomy(**DEEP | {"max_steps": 2})
    three, five = ([each["bytes"] for each in moved(steps)] for steps in (3, 5))
    assert five == three != []


def test_the_plan_is_dropped_when_the_neighbour_has_gone():
    def neighbour(step, _):
        held[:] = hold(0.55 * peak) if step == 1 else held if step < 4 else []

    held, (right, peak) = [], roomy(max_steps=13, **TINY)
    simdev.reset(1.3 * peak)
    assert distance(run(AfterStep(neighbour), max_steps=13, ours=EXACT, **TINY), right) == 0
    assert [found["step"] for found in findings("oom-recovered") + findings("remedy-lifted")] == [2, 12]


@pytest.mark.parametrize("recomputing_takes", [0.5, 2])
def test_a_long_run_keeps_the_quicker_of_offloading_and_recomputing_a_few_layers(monkeypatch, recomputing_takes):
    def counted():
        model = TINY["model"]()
        for layer in model.model.layers:
            layer.mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        return model

    def after_step(step, control):
        layers.append(len(calls))
        calls.clear()
        control.should_training_stop = step == 16

    calls, layers, options = [], [], TINY | {"model": counted, "max_steps": 99}
    right, peak = roomy(AfterStep(after_step), **options)
    monkeypatch.setattr(plan, "perf_counter", lambda: 1e12 * (recomputing_takes if len(calls) > 4 else 1))
    simdev.reset(0.9 * peak)
    assert distance(run(AfterStep(after_step), ours=EXACT, **options), right) == 0
    assert (max(layers), layers[-1]) == (5, 5 if recomputing_takes < 1 else 4)
    assert (len(findings("oom-recovered")), findings("remedy-lifted")) == (1, [])


def test_the_optimizers_state_is_not_cut_from_the_block_that_the_logits_need():
    options = {"model": lambda: llama(2, 16, 0.1, 8192), "data": text(8, 128), "batch": 2, "accumulate": 1}
    right, peak = roomy(optim="adamw_torch", **options)
    simdev.reset(0.6 * peak)
    assert (distance(run(optim="adamw_torch", **options), right), remedies()) == (0, ["sliced-loss"])


def test_a_remedy_that_saves_nothing_is_taken_off():
    """The only layer is recomputed at once, and no more memory was short than for two errors."""

    def failing_twice():
        model = llama(1, 16)
        model.lm_head.register_forward_pre_hook(lambda *_: simdev.fail_allocation(failures.pop()) if failures else None)
        return model

    failures, options = [1, 1], {"model": failing_twice, "data": text(16, 8), "accumulate": 1}
    run(ours=only("checkpointing"), **options)
    assert (remedies(), finding("remedy-lifted")["step"], findings("remedy-cost")) == (["checkpointing"], 2, [])
