"""Each update is finite, and reaches every layer."""

import types

import optuna
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from observatory import NonFiniteError
from tests.support.toys import (
    AfterStep,
    Normed,
    Toy,
    distance,
    finding,
    findings,
    llama,
    pictures,
    recorded,
    report,
    rows,
    text,
    trained,
    trainer,
    warnings,
    weights,
)

NAN = float("nan")
ONE_SGD_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "logging_steps": 1}


def spoiled_from(first, last, factor=NAN):
    return lambda model, x, loss: loss * factor if first <= len(model.seen) // 2 + 1 <= last else loss


def is_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("factor", [NAN, float("inf")])
@pytest.mark.parametrize("options", [{"optim": "adamw_torch"}, {"optim": "adamw_torch_fused", "max_grad_norm": 0}])
def test_a_nonfinite_update_is_skipped_as_if_its_rows_had_not_come(options, factor):
    class Skips(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 3:
                model.zero_grad()

    oracle = trained(Toy(), rows(16), Skips(), ours=False, **options)
    assert distance(trained(Toy(spoiled_from(4, 4, factor)), rows(16), **options), oracle) == 0
    assert (finding("nonfinite-loss")["step"], finding("nonfinite-gradients")["step"]) == (4, 4)
    assert (report()["skipped_steps"], report()["samples"]) == (1, 14)


def test_a_skip_restores_batch_norms_statistics():
    built = trained(Normed(spoil=lambda model, x: x * NAN if model.calls == 2 else x), pictures(8))
    assert is_finite(weights(built))
    assert built.model.blocks[0][1].num_batches_tracked == 3


def test_gradients_spoiled_after_clipping_are_seen():
    class Spoils(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            model.head.bias.grad *= NAN if state.global_step == 1 else 1

    assert is_finite(weights(trained(Toy(), rows(8), Spoils())))


@pytest.mark.parametrize(
    "spoil",
    [lambda model, x, loss: loss + NAN if len(model.seen) % 4 == 0 else loss, spoiled_from(2, 2, factor=1e25)],
    ids=["a NaN loss", "a norm that overflows"],
)
def test_finite_gradients_keep_their_update(spoil):
    stock, ours = (trained(Toy(spoil), rows(40), accumulate=2, ours=ours) for ours in (False, True))
    assert (distance(ours, stock), report()["skipped_steps"]) == (0, 0)


def test_a_fault_on_every_step_does_not_fill_the_record():
    trained(Toy(lambda model, x, loss: loss + NAN), rows(200))
    assert [found["step"] for found in findings("nonfinite-loss")] == [*range(1, 11), 16, 32, 64]


def test_several_skips_in_a_row_stop_the_run():
    built = trainer(Toy(spoiled_from(3, 99)), rows(40), ours={"max_skips": 3})
    with pytest.raises(NonFiniteError, match="3 steps in a row, from step 3"):
        built.train()
    assert is_finite(weights(built))
    assert (report()["status"], finding("training-diverged")["step"]) == ("failed", 5)


def test_the_guard_outlasts_a_change_inside_accelerates_optimizer():
    def replace(step, control):
        if step == 2:
            groups = [{"params": group["params"]} for group in built.optimizer.param_groups]
            built.optimizer.optimizer = torch.optim.SGD(groups, lr=0.01)

    built = trainer(Toy(spoiled_from(4, 4)), rows(12), AfterStep(replace))
    built.train()
    assert (is_finite(weights(built)), report()["skipped_steps"]) == (True, 1)


def clean(optimizer, *hook_arguments):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad.nan_to_num_(0, 0, 0)


class Cleaning(torch.optim.AdamW):
    def step(self, closure=None):
        clean(self)
        return super().step(closure)


def with_a_cleaning_hook(parameters):
    (optimizer := torch.optim.AdamW(parameters)).register_step_pre_hook(clean)
    return optimizer


def with_a_patched_step(parameters):
    optimizer = torch.optim.AdamW(parameters)
    optimizer.step = types.MethodType(lambda self, closure: clean(self) or type(self).step(self), optimizer)
    return optimizer


def with_a_nan_in_one_gradient(make_optimizer, **options):
    model = Toy(lambda model, x, loss: loss + (0 * model.head.weight[0, 0]).sqrt())
    return trained(
        model, rows(24), max_grad_norm=0, init={"optimizers": (make_optimizer(model.parameters()), None)}, **options
    )


@pytest.mark.parametrize("make_optimizer", [Cleaning, with_a_cleaning_hook, with_a_patched_step, torch.optim.Rprop])
def test_an_optimizer_that_cleans_its_gradients_trains_as_on_stock(make_optimizer):
    runs = (with_a_nan_in_one_gradient(make_optimizer, ours=ours) for ours in (False, True))
    assert (distance(*runs), report()["skipped_steps"], warnings()) == (0, 0, [])
    assert "stayed finite" in finding("nonfinite-gradients")["action"]


def test_an_optimizer_that_might_have_cleaned_them_is_named_and_its_checkpoints_are_guarded(tmp_path):
    class Own(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    with_a_nan_in_one_gradient(Own, out=tmp_path, save_steps=12)
    assert "Own.step may clean the gradients. They have reached" in finding("nonfinite-gradients")["action"]
    assert {"nonfinite-gradients", "training-diverged", "nonfinite-weights"} <= set(warnings())
    assert list(tmp_path.glob("checkpoint-*")) == []


def test_a_subclass_that_leaves_the_step_alone_is_guarded():
    with pytest.raises(NonFiniteError):
        with_a_nan_in_one_gradient(type("Own", (torch.optim.AdamW,), {}))


EVALUATED = {"eval_strategy": "steps", "eval_steps": 4}


def test_a_late_divergence_still_ends_with_the_best_model():
    def run(ours):
        plan = EVALUATED | {"save_steps": 4, "load_best_model_at_end": True, "init": {"eval_dataset": rows(4)}}
        return trained(Toy(spoiled_from(10, 99)), rows(40), ours=ours, **plan)

    stock, ours = run(False), run(True)
    assert (distance(ours, stock), ours.state.global_step, finding("training-diverged")["step"]) == (0, 14, 14)


def test_a_trial_that_diverges_neither_ends_the_search_nor_wins_it():
    """Its weights from before it diverged are the better ones."""
    models, rates = iter([Toy(), Toy(spoiled_from(10, 99)), Toy()]), iter([1e-2, 1e-6])

    def space(trial):
        return {"learning_rate": trial.suggest_float("learning_rate", rate := next(rates), rate)}

    init = {"model_init": lambda: next(models), "eval_dataset": rows(4)}
    built = trainer(None, rows(40), init=init, **EVALUATED)
    assert built.hyperparameter_search(space, n_trials=2, backend="optuna").hyperparameters == {"learning_rate": 1e-6}


def test_a_trial_that_diverges_does_not_end_a_study_of_the_scripts_own():
    study = optuna.create_study()
    study.optimize(lambda trial: trained(Toy(spoiled_from(3, 99)), rows(40)).state.global_step, n_trials=2)
    assert [trial.value for trial in study.trials] == [7, 7]


def test_one_good_step_ends_a_row_of_skips():
    model, bad = Toy(), {3, 4, 6, 7, 10, 11}
    model.spoil = lambda model, x, loss: loss * NAN if len(model.seen) // 2 + 1 in bad else loss
    assert is_finite(weights(trained(model, rows(24), ours={"max_skips": 3})))
    assert {found["step"] for found in findings("nonfinite-gradients")} == bad


def test_watching_names_the_nan_and_lets_it_in(tmp_path):
    built = trained(Toy(spoiled_from(3, 3)), rows(20), out=tmp_path, save_steps=5, ours={"mode": "watch"})
    assert not is_finite(weights(built))
    assert {"nonfinite-loss", "nonfinite-gradients", "nonfinite-weights", "training-diverged"} == set(warnings())
    assert (tmp_path / "checkpoint-10").exists()


def test_nonfinite_weights_never_displace_the_last_good_checkpoint(tmp_path):
    model = Toy()
    poison = AfterStep(lambda step, _: step == 4 and model.head.bias.data.fill_(NAN))
    trained(model, rows(12), poison, out=tmp_path, save_steps=2, save_total_limit=1)
    [kept] = tmp_path.glob("checkpoint-*")
    assert kept.name == "checkpoint-2"
    assert is_finite(load_file(kept / "model.safetensors"))
    assert [path.name for path in tmp_path.glob("_nonfinite/*")] == ["checkpoint-6"]
    assert finding("nonfinite-weights")["step"] == 4


def test_a_frozen_parameter_that_turns_nonfinite_spoils_a_checkpoint_too(tmp_path):
    """As a codebook that follows its inputs by a moving average."""
    model = Toy()
    model.codebook = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    model.unset = torch.nn.Parameter(torch.full((2,), NAN), requires_grad=False)
    model.log_prior = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    unseen = AfterStep(lambda step, _: model.log_prior.data.fill_(float("-inf")))
    poison = AfterStep(lambda step, _: step == 4 and model.codebook.data.fill_(NAN))
    trained(model, rows(12), unseen, poison, out=tmp_path, save_steps=2, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert finding("nonfinite-weights")["evidence"]["tensors"] == ["codebook"]


def test_nonfinite_weights_are_never_the_best(tmp_path):
    model, scores = Toy(), iter([1, 2, 3])
    poison = AfterStep(lambda step, _: step == 4 and model.head.bias.data.fill_(NAN))
    init = {"eval_dataset": rows(2), "compute_metrics": lambda _: {"score": next(scores)}}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "eval_strategy": "steps", "eval_steps": 2}
    built = trained(model, rows(12), poison, out=tmp_path, save_steps=2, save_total_limit=1, init=init, **best)
    assert (is_finite(weights(built)), built.state.best_metric) == (True, 1)


def test_a_run_that_is_stopped_says_that_its_weights_are_spoiled():
    """In fp16 Adam's epsilon is 0, so finite gradients give NaN weights, and the skips come too late."""
    with pytest.raises(NonFiniteError):
        trained(llama(1, 16).half(), text(16, 8), optim="adamw_torch")
    assert "not usable" in finding("nonfinite-weights")["action"]


def test_complex_weights_are_guarded_too(tmp_path):
    model = Toy(lambda model, x, loss: loss + model.phase.abs().sum())
    model.phase = torch.nn.Parameter(torch.ones(2, dtype=torch.cfloat))
    poison = AfterStep(lambda step, _: step == 2 and model.phase.data.fill_(NAN))
    trained(model, rows(4), poison, out=tmp_path, save_steps=1, optim="adamw_torch")
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_mask_of_minus_infinity_is_no_fault(tmp_path):
    model = Toy()
    model.register_buffer("mask", torch.tensor([0, float("-inf")]))
    trained(model, rows(4), out=tmp_path, save_steps=2)
    assert (warnings(), (tmp_path / "checkpoint-2").exists()) == ([], True)


def test_nan_in_evaluation_is_named():
    model = Toy(lambda model, x, loss: loss if x.max() < 2 else loss * NAN)
    trainer(model, None, per_device_eval_batch_size=2).evaluate(rows(20))
    assert finding("nonfinite-eval-loss")["evidence"] == {"nonfinite_batches": 9, "batches": 10}


def test_a_prediction_step_that_returns_nothing_serves_a_loop_of_ones_own():
    class Collecting(Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            self.rows_seen += len(inputs["x"])
            return ()

        def evaluation_loop(self, dataloader, *args, **kwargs):
            for batch in dataloader:
                self.prediction_step(self.model, batch, True)
            return EvalLoopOutput(None, None, {}, self.rows_seen)

    built = trainer(Toy(), None, kind=Collecting)
    built.rows_seen = 0
    built.evaluate(rows(6))
    assert (built.rows_seen, warnings()) == (6, [])


def test_a_parameter_without_a_gradient_is_named_long_before_the_end():
    model = Toy()
    model.unused, model.frozen = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).requires_grad_(False)
    trained(model, rows(8), max_steps=70)
    found = finding("parameters-without-gradient")
    assert (found["step"], found["evidence"]["parameters"]) == (50, ["unused.weight", "unused.bias"])
    assert warnings() == ["parameters-without-gradient"]


@pytest.mark.parametrize("is_used", [False, True])
def test_an_empty_parameter_has_nothing_to_learn(is_used):
    model = Toy(lambda model, x, loss: loss + model.empty.sum() if is_used else loss)
    model.empty = torch.nn.Parameter(torch.zeros(0, 4))  # as in YOLOS with one layer
    trained(model, rows(8))
    assert warnings() == []


def test_a_parameter_that_the_optimizer_lacks_is_named():
    model = Toy()
    trained(model, rows(8), init={"optimizers": (torch.optim.SGD(model.head.parameters(), lr=0.1), None)})
    assert finding("parameters-unchanged")["evidence"]["parameters"] == ["hidden.weight", "hidden.bias"]


def test_updates_that_are_rounded_away_are_named():
    trained(llama().bfloat16(), text(16, 16), learning_rate=1e-4)
    found = finding("parameters-unchanged")
    assert found["severity"] == "warning"
    assert "model.norm.weight" in found["evidence"]["parameters"]
    assert "lm_head.weight" not in found["evidence"]["parameters"]


@pytest.mark.parametrize(("steps", "is_added"), [(160, False), (30, False), (160, True)])
def test_a_layer_that_is_unfrozen_but_not_in_the_optimizer_is_named(steps, is_added):
    def unfreeze(step, control):
        if step == 10:
            built.model.hidden.requires_grad_(True)
            if is_added:
                built.optimizer.param_groups[0]["params"] += built.model.hidden.parameters()

    model = Toy()
    model.hidden.requires_grad_(False)
    built = trainer(model, rows(2 * steps), AfterStep(unfreeze))
    built.train()
    named = [(found["evidence"]["parameters"], found["step"] < 160) for found in findings("parameters-unchanged")]
    assert named == ([] if is_added else [(["hidden.weight", "hidden.bias"], True)])


@pytest.mark.parametrize("name", ["head", "dropout"], ids=["replaced", "added"])
def test_a_layer_that_is_new_in_mid_run_is_named(name):
    model = Toy()
    layer = torch.nn.Linear(4, 1 if name == "head" else 4)
    trained(model, rows(40), AfterStep(lambda step, _: step == 3 and setattr(model, name, layer)))
    assert finding("parameters-unchanged")["evidence"]["parameters"] == [f"{name}.weight", f"{name}.bias"]


def test_a_group_with_a_rate_of_zero_is_no_fault():
    model = Toy()
    groups = [{"params": model.hidden.parameters(), "lr": 0.0}, {"params": model.head.parameters()}]
    trained(model, rows(12), init={"optimizers": (torch.optim.AdamW(groups), None)})
    assert (warnings(), finding("parameters-unchanged")["severity"]) == ([], "info")


def test_weight_decay_does_not_hide_a_layer_that_learns_nothing():
    model = Toy(lambda model, x, loss: loss + model.up(model.down(x)).mean())
    model.down, model.up = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    model.up.requires_grad_(False).weight.zero_()
    trained(model, rows(12), weight_decay=0.1)
    assert finding("parameters-unchanged")["evidence"]["parameters"] == ["down.weight"]


@pytest.mark.parametrize("loads_best", [False, True])
def test_weights_that_an_overflow_of_adams_state_has_stopped_are_named(loads_best):
    class Enlarges(TrainerCallback):
        """After Trainer has taken the norm, which on some releases turns so large a gradient into NaN."""

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            model.head.weight.grad *= 1e25 if state.global_step == 3 else 1

    best = {"load_best_model_at_end": loads_best, "eval_strategy": "steps", "eval_steps": 8, "save_steps": 8}
    trained(Toy(), rows(16), Enlarges(), init={"eval_dataset": rows(2)}, **best)
    assert "stopped training" in finding("parameters-unchanged")["message"]
    assert [line["finding"]["code"] for line in recorded("finding")].count("parameters-unchanged") == 1
