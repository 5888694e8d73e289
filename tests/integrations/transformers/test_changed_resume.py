"""A resume in a run that is not quite the checkpoint's is right, or says what it is not."""

import datasets
import pytest
from transformers import TrainerCallback

from tests.integrations.transformers.test_resume import NoisyRows, StatefulStream
from tests.support.toys import (
    AfterStep,
    Stream,
    Toy,
    distance,
    finding,
    logged,
    rows,
    stop_at,
    trained,
    warnings,
)


def doubt():
    found = finding("resume-misplaced")
    assert not found["evidence"]["exact"]
    return found["action"]


def hub_rows(shards=10):
    data = datasets.Dataset.from_list([{"x": [float(i)], "labels": [0.0]} for i in range(40)])
    return data.to_iterable_dataset(num_shards=shards)


@pytest.mark.parametrize(
    "stream",
    [lambda: hub_rows().filter(lambda row: True), lambda: hub_rows(shards=2), lambda: StatefulStream(40)],
    ids=["filtered", "in other shards", "of another class"],
)
def test_a_streams_state_is_not_loaded_into_another_stream(tmp_path, stream):
    trained(Toy(), hub_rows(), stop_at(3), out=tmp_path, max_steps=5)
    assert trained(Toy(), stream(), out=tmp_path, resume=True, max_steps=5).model.seen == [6, 7, 8, 9]
    assert "the data was" in doubt()


@pytest.mark.parametrize(
    ("before", "written_by_us", "after", "options", "reason"),
    [
        (rows(9), True, rows(10), {}, "the data was 9 rows and is now 10 rows"),
        (Stream(9), True, rows(10), {}, "the data was Stream and is now 10 rows"),
        (rows(8), False, rows(20), {}, "do not fit this dataset"),
        (rows(10), False, rows(10), {"seed": 1}, "seed was 42 and is now 1"),
        (rows(10), True, rows(10), {"data_seed": 1}, "seed was 42 and is now 1"),
    ],
)
def test_a_pass_in_another_order_is_not_called_exact(tmp_path, before, written_by_us, after, options, reason):
    trained(Toy(), before, stop_at(2), out=tmp_path, max_steps=4, ours=written_by_us)
    trained(Toy(), after, out=tmp_path, resume=True, max_steps=4, **options)
    assert reason in doubt()


def test_other_data_and_another_seed_between_two_passes_are_no_fault(tmp_path):
    trained(Toy(), rows(3), stop_at(2), out=tmp_path, num_train_epochs=2)
    trained(Toy(), rows(4), out=tmp_path, resume=True, num_train_epochs=2, seed=1)
    assert warnings() == []


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_checkpoint_of_the_model_only_goes_on_with_its_schedule(tmp_path, accumulate):
    plan = {"out": tmp_path, "save_only_model": True, "warmup_steps": 2, "logging_steps": 1}
    trained(Toy(), rows(24), stop_at(6), **plan)
    plan |= {"accumulate": accumulate}
    resumed = trained(Toy(), rows(24), resume=True, **plan)
    assert "save_only_model" in doubt()
    rates = [logged(run, "learning_rate")[-3:] for run in (resumed, trained(Toy(), rows(24), **plan))]
    assert rates[0] == rates[1]


def test_watching_says_why_a_resume_is_inexact(tmp_path):
    trained(Toy(), rows(8), stop_at(2), out=tmp_path, save_only_model=True)
    trained(Toy(), rows(8), out=tmp_path, resume=True, ours={"mode": "watch"})
    assert "save_only_model" in doubt()


def test_a_resume_that_takes_no_step_where_trainer_would_train_says_so(tmp_path):
    trained(Toy(), rows(4), out=tmp_path, save_strategy="epoch")
    trained(Toy(), rows(4), out=tmp_path, resume=True)
    assert warnings() == []
    assert trained(Toy(), rows(20), out=tmp_path, resume=True).model.seen == []
    found = finding("resume-misplaced")
    assert ("takes no step" in found["action"], "num_train_epochs" in found["advice"]) == (True, True)


def test_a_checkpoint_of_the_step_that_cuts_an_epoch_short_goes_on_with_the_next(tmp_path):
    def run(**options):
        cut = AfterStep(lambda step, control: step == 2 and setattr(control, "should_epoch_stop", True))
        init = {"eval_dataset": NoisyRows()}
        return trained(Toy(), NoisyRows(), cut, num_train_epochs=2, eval_strategy="epoch", init=init, **options)

    whole = run(out=tmp_path, save_steps=2)
    assert distance(run(resume=tmp_path / "checkpoint-2"), whole) == 0


def test_going_back_to_the_best_model_is_not_taken_for_weights_that_never_changed(tmp_path):
    plan = {"out": tmp_path, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    plan |= {"load_best_model_at_end": True, "metric_for_best_model": "flat"}
    plan |= {"init": {"eval_dataset": rows(2), "compute_metrics": lambda predictions: {"flat": 1.0}}}
    first = trained(Toy(), rows(12), stop_at(2), **plan)
    assert (distance(trained(Toy(), rows(12), resume=True, **plan), first), warnings()) == (0, [])


@pytest.mark.parametrize(
    ("change", "scheduler"),
    [({"learning_rate": 1e-3}, "linear"), ({"weight_decay": 0.1}, "constant"), ({"adam_beta2": 0.9}, "linear")],
)
def test_an_argument_that_the_checkpoints_optimizer_overrides_is_named(tmp_path, change, scheduler):
    plan = {"out": tmp_path, "lr_scheduler_type": scheduler}
    trained(Toy(), rows(8), stop_at(2), **plan)
    trained(Toy(), rows(8), resume=True, **plan, **change)
    assert finding("arguments-overridden")["evidence"]["arguments"] == list(change)


def test_a_new_learning_rate_that_a_callback_puts_in_is_not_named(tmp_path):
    class Lowers(TrainerCallback):
        def on_train_begin(self, args, state, control, lr_scheduler, **kwargs):
            lr_scheduler.base_lrs = [args.learning_rate] * len(lr_scheduler.base_lrs)

    trained(Toy(), rows(8), stop_at(2), out=tmp_path)
    trained(Toy(), rows(8), Lowers(), out=tmp_path, resume=True, learning_rate=1e-3)
    assert warnings() == []


def test_a_streams_state_is_not_loaded_into_a_map_with_other_batches(tmp_path):
    def run(size, *callbacks, **options):
        stream = hub_rows(shards=2).map(lambda batch: batch, batched=True, batch_size=size)
        return trained(Toy(), stream, *callbacks, out=tmp_path, max_steps=5, **options)

    run(4, stop_at(3))
    assert run(5, resume=True).model.seen == [6, 7, 8, 9]


def test_the_finding_names_each_place_where_the_data_and_the_batch_size_have_changed(tmp_path):
    trained(Toy(), rows(100), stop_at(10), out=tmp_path, batch=4)
    resumed = trained(Toy(), rows(160), out=tmp_path, resume=True, batch=8)
    found = finding("resume-misplaced")
    assert ("stopped at row 40 of epoch 1" in found["message"], len(resumed.model.seen)) == (True, 120)
    assert found["action"].startswith("The run goes on at row 40 of epoch 1")


def test_the_finding_says_what_trainer_does_with_a_new_batch_size(tmp_path):
    trained(Toy(), rows(40), stop_at(2), out=tmp_path, batch=4)
    stock = trained(Toy(), rows(40), out=tmp_path, resume=True, batch=8, ours=False)
    trained(Toy(), rows(40), out=tmp_path, resume=True, batch=8)
    skipped = 40 - len(stock.model.seen)
    expected = "ignore the new batch size" if skipped == 8 else f"Trainer would go on at row {skipped} of epoch 1"
    assert expected in finding("resume-misplaced")["message"]


def test_a_stock_checkpoint_of_another_dataset_does_not_blame_the_data_loader(tmp_path):
    trained(Toy(), rows(100), stop_at(5), batch=8, out=tmp_path, num_train_epochs=2, ours=False)
    trained(Toy(), rows(160), batch=8, out=tmp_path, num_train_epochs=2, resume=True)
    assert finding("correction-unavailable")["message"].endswith("checked: its files do not fit this dataset.")
