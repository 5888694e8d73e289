"""A run takes the steps, and sees the rows, that its arguments promise."""

import pytest
import torch
from transformers import ProgressCallback, Trainer, TrainerCallback

from observatory import ObservatoryCallback, StepAccountingCallback
from tests.support.reference import Job
from tests.support.toys import (
    RELEASE,
    ROUNDS_DOWN,
    AfterStep,
    SizedStream,
    Stream,
    Toy,
    distance,
    finding,
    findings,
    logged,
    report,
    rows,
    stop_at,
    times_seen,
    trained,
    trainer,
    warnings,
)

TEN_EPOCHS = {"batch": 20, "accumulate": 2, "num_train_epochs": 10, "logging_steps": 1}


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_resume_points_equal_a_plain_loop(seed):
    assert Job.random(seed).faults(ours=True) == set(), Job.random(seed)


@pytest.mark.parametrize("late", [False, True])
def test_ten_epochs_are_ten_epochs(late):
    built = trainer(Toy(), rows(91), ours=not late, **TEN_EPOCHS)
    if late:
        built.add_callback(StepAccountingCallback())
    built.train()
    assert (built.state.global_step, built.state.epoch, times_seen(built.model.seen)) == (30, 10, {10: 91})
    assert report()["learning_rate"] == pytest.approx(1e-2 / 30)
    assert (report()["epochs"], report()["samples"], report()["planned_steps"]) == (10, 910, 30)
    assert set(warnings()) == ({"steps-miscounted", "last-window-misweighted"} if ROUNDS_DOWN else set())


def test_accumulation_longer_than_an_epoch_still_trains():
    built = trained(Toy(), rows(91), batch=8, accumulate=16, num_train_epochs=10)
    assert (built.state.global_step, times_seen(built.model.seen)) == (10, {10: 91})
    assert bool(findings("last-window-dropped")) == ROUNDS_DOWN


@pytest.mark.parametrize("settings", [{"mode": "watch"}, {"disable": "steps, loss-weight"}])
@pytest.mark.parametrize("plan", [TEN_EPOCHS, {"batch": 8, "accumulate": 16, "num_train_epochs": 10}])
def test_watching_reports_and_changes_nothing(settings, plan):
    stock, watched = (trained(Toy(), rows(91), ours=ours, **plan) for ours in (False, settings))
    assert (distance(watched, stock), watched.model.seen) == (0, stock.model.seen)
    assert logged(watched, "epoch") == logged(stock, "epoch")
    assert bool(warnings()) == ROUNDS_DOWN
    if ROUNDS_DOWN and plan is TEN_EPOCHS:
        assert report()["epochs"] == pytest.approx(6.8)
        assert finding("steps-miscounted")["action"].startswith("Nothing was changed")
        assert "gradient_accumulation_steps" in finding("steps-miscounted")["advice"]


@pytest.mark.parametrize("late", [False, True])
def test_ratios_warmup_and_the_progress_bar_follow_the_corrected_total(tmp_path, late):
    plan = TEN_EPOCHS | {"logging_steps": 0.1, "save_steps": 0.5, "eval_steps": 0.2, "eval_strategy": "steps"}
    plan["warmup_ratio" if RELEASE < (5, 0) else "warmup_steps"] = 0.2
    bar, seen = ProgressCallback(), []
    note = AfterStep(lambda step, _: seen.append((bar.training_bar.total, built.lr_scheduler.get_last_lr()[0])))
    built = trainer(Toy(), rows(91), bar, note, ours=not late, out=tmp_path, init={"eval_dataset": rows(2)}, **plan)
    if late:
        built.add_callback(ObservatoryCallback())
    built.train()
    assert [total for total, _ in seen] == [30] * 30
    assert max(range(30), key=lambda index: seen[index][1]) + 1 == 6
    assert (len(logged(built, "loss")), len(logged(built, "eval_loss"))) == (10, 5)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-15", "checkpoint-30"]


def test_a_partial_window_of_a_stream_is_applied_unseen_by_other_callbacks():
    class Substeps(TrainerCallback):
        count = 0

        def on_substep_end(self, *args, **kwargs):
            self.count += 1

    tokens = {"include_num_input_tokens_seen": True}
    built = trained(Toy(), Stream(10), substeps := Substeps(), accumulate=4, max_steps=4, **tokens)
    assert (times_seen(built.model.seen), report()["samples"], report()["epochs"]) == ({2: 10}, 20, 2)
    # A loop that has to be walked to its update takes the last real batch for a substep.
    assert substeps.count == (8 if "last-window-dropped" in warnings() else 6)


def test_epochs_of_a_stream_are_passes():
    built = trained(Toy(), Stream(10), max_steps=12)
    assert (report()["epochs"], built.state.epoch, warnings()) == (pytest.approx(2.4), 2.4, [])
    trained(Toy(), Stream(100), max_steps=3)
    assert report()["epochs"] is None


def test_a_length_that_is_too_large_is_named_with_its_effect():
    built = trained(Toy(), SizedStream(20, claimed=40), num_train_epochs=2)
    evidence = finding("dataset-length-wrong")["evidence"]
    assert (evidence["real_batches"], evidence["expected_steps"], evidence["planned_steps"]) == (10, 20, 40)
    assert (built.state.global_step, report()["epochs"]) == (20, 2)
    assert finding("steps-off-plan")["evidence"] == {"steps": 20, "planned_steps": 40}


@pytest.mark.parametrize("mode", ["fix", "watch"])
@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_a_length_that_is_too_small_is_named(accumulate, mode):
    trained(Toy(), SizedStream(40, claimed=20), accumulate=accumulate, num_train_epochs=2, ours={"mode": mode})
    assert "never trained on" in finding("dataset-length-wrong")["message"]


def test_a_true_length_and_an_early_stop_are_no_fault():
    trained(Toy(), SizedStream(21), stop_at(14), num_train_epochs=2)
    assert warnings() == []


def test_a_stream_that_can_be_read_only_once_is_named():
    class Once(Stream):
        left = iter(rows(6))

        def __iter__(self):
            return self.left

    trained(Toy(), Once(6), max_steps=10, accelerator_config={"dispatch_batches": False})
    assert "more than once" in finding("steps-off-plan")["message"]


def test_auto_find_batch_size_is_told_with_the_true_count():
    def spoil(model, x, loss):
        if len(x) == 8 and len(model.seen) >= 24:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    built = trained(Toy(spoil), rows(56), batch=8, auto_find_batch_size=True, ours={"disable": "replay"})
    evidence = finding("batch-size-restart")["evidence"]
    assert (evidence["updates_kept"], evidence["true_total"]) == (3, 3 + built.state.global_step)
    assert (report()["steps"], report()["samples"]) == (evidence["true_total"], 80)
    assert set(warnings()) - {"gc-bound"} == {"batch-size-restart"}  # Trainer collects all garbage to restart


def test_a_replaced_loop_is_measured_and_said_to_be_out_of_reach():
    class OwnLoop(Trainer):
        def _inner_training_loop(self, batch_size=None, args=None, **kwargs):
            handler, self.current_gradient_accumulation_steps = self.callback_handler, 1
            self.create_optimizer_and_scheduler(4)
            handler.train_dataloader = self.get_train_dataloader()
            handler.on_train_begin(args, self.state, self.control)
            for batch in handler.train_dataloader:
                handler.on_step_begin(args, self.state, self.control)
                self.training_step(self.model, batch)
                self.optimizer.step()
                self.model.zero_grad()
                self.state.global_step += 1
                self.state.max_steps = 4
                handler.on_step_end(args, self.state, self.control)
            handler.on_train_end(args, self.state, self.control)

    stock, ours = (trained(Toy(), rows(8), kind=OwnLoop, ours=ours) for ours in (False, True))
    assert (distance(ours, stock), report()["steps"], report()["samples"]) == (0, 4, 8)
    assert warnings() == ["correction-unavailable"]


def test_the_plan_counts_data_parallels_batch():
    built = trainer(Toy(), rows(91), batch=10, accumulate=2, num_train_epochs=2)
    # Without GPUs nn.DataParallel calls its module as it is, with the batch of both devices.
    built.args._n_gpu, built._train_batch_size = 2, 20
    built.train()
    assert isinstance(built.model_wrapped, torch.nn.DataParallel)
    assert (built.state.global_step, times_seen(built.model.seen), report()["samples"]) == (6, {2: 91}, 182)


def test_a_scheduler_of_the_users_own_is_left_alone():
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    built = trained(model, rows(10), accumulate=2, num_train_epochs=2, init={"optimizers": (optimizer, scheduler)})
    assert (built.lr_scheduler, scheduler.last_epoch) == (scheduler, 6)
    assert all("your own" in found["action"] for found in findings("steps-miscounted"))
