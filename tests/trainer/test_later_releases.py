"""A later release may change what we hook. Here a method and the loop's call of it change together."""

import pytest
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from tests.support.toys import Toy, distance, findings, report, rows, trainer, warnings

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
