"""A later release may change what we hook. Here a method and the loop's call of it change together."""

import inspect
import types

import pytest
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from tests.support.toys import Toy, distance, findings, report, rows, stop_at, trained, trainer, warnings

pytestmark = pytest.mark.newest_only


def called_otherwise(owner_of, name, rearrange, ours):
    class Caller(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            method = getattr(owner := owner_of(built), name)
            setattr(owner, name, lambda *args, **kwargs: method(*rearrange(*args), **kwargs))

    options = {"eval_strategy": "steps", "eval_steps": 2, "init": {"eval_dataset": rows(2)}}
    built = trainer(Toy(dropout=0.1), rows(14), Caller(), accumulate=2, save_steps=2, ours=ours, **options)
    built.train()
    return built


@pytest.mark.parametrize("event", ["epoch_begin", "step_begin", "substep_end", "step_end", "save", "evaluate"])
def test_an_event_may_gain_an_argument(monkeypatch, event):
    stock = getattr(CallbackHandler, f"on_{event}")
    monkeypatch.setattr(CallbackHandler, f"on_{event}", lambda self, *args, **kwargs: stock(self, *args[:-1], **kwargs))
    change = lambda built: built.callback_handler, f"on_{event}", lambda *args: (*args, None)
    assert distance(called_otherwise(*change, ours=False), called_otherwise(*change, ours=True)) == 0
    assert (report()["steps"], warnings()) == (4, [])


@pytest.mark.breaks_a_part
@pytest.mark.parametrize("name", ["get_batch_samples", "training_step", "_save_checkpoint", "prediction_step"])
def test_a_hook_steps_aside_where_what_it_reads_has_moved(monkeypatch, name):
    stock = getattr(Trainer, name)
    moved = {
        "get_batch_samples": lambda self, new, epoch_iterator, *rest: stock(self, epoch_iterator, *rest),
        "training_step": lambda self, new, model, inputs, *rest: stock(self, model, inputs, *rest),
        "_save_checkpoint": lambda self, new, model, trial: stock(self, model, trial),
        "prediction_step": lambda self, new, model, inputs, *rest, **named: stock(self, model, inputs, *rest, **named),
    }
    monkeypatch.setattr(Trainer, name, moved[name])
    change = lambda built: built, name, lambda *args: (None, *args)
    assert distance(called_otherwise(*change, ours=False), called_otherwise(*change, ours=True)) == 0
    assert report()["status"] == "finished"
    assert any(f"{name} is not as expected" in found["message"] for found in findings("probe-failed"))


def rename(patch, name):
    """Trainer's attribute, and its own uses of it."""

    def renamed(code):
        names = tuple(f"{each}_v2" if each == name else each for each in code.co_names)
        inner = tuple(renamed(each) if isinstance(each, types.CodeType) else each for each in code.co_consts)
        return code.replace(co_names=names, co_consts=inner)

    for function in map(inspect.unwrap, filter(inspect.isfunction, vars(Trainer).values())):
        if name in function.__code__.co_names:
            patch.setattr(function, "__code__", renamed(function.__code__))
    if name in vars(Trainer):
        patch.setattr(Trainer, f"{name}_v2", vars(Trainer)[name], raising=False)
        patch.delattr(Trainer, name)


@pytest.mark.breaks_a_part
@pytest.mark.parametrize(
    "name",
    [
        "get_batch_samples",
        "training_step",
        "_save_checkpoint",
        "_get_output_dir",
        "_train_batch_size",
        "_load_rng_state",
        "_load_callback_state",
        "_determine_best_metric",
        "_evaluate",
    ],
)
def test_a_resume_is_right_when_an_internal_has_another_name(monkeypatch, tmp_path, name):
    def run(*callbacks, **options):
        return trained(Toy(dropout=0.1), rows(16), *callbacks, accumulate=2, num_train_epochs=2, **options)

    whole = run(ours=False)
    with monkeypatch.context() as patch:
        rename(patch, name)
        run(stop_at(2), out=tmp_path)
        assert "steps-off-plan" not in warnings()
        assert distance(run(resume=tmp_path / "checkpoint-2"), whole) == 0
    assert distance(run(resume=tmp_path / "checkpoint-2"), whole) == 0, "its checkpoint misleads a later run"
