"""Lightning's `fit()` under install()."""

import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, default_collate

from observatory.runtime.run import open_runs
from tests.support.scripts import installed, is_finite, spoiled_row
from tests.support.toys import Stream, Toy, distance, finding, recorded, report, rows, warnings, weights

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Batches:
    def __iter__(self):
        return (default_collate(rows(12)[start : start + 2]) for start in range(0, 12, 2))


def module_of(package, spoil=None):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = Toy(spoil, dropout=0.1)

        def training_step(self, inputs, index):
            self.log("index", float(index))
            return self.toy(**inputs)["loss"]

        def validation_step(self, inputs, index):
            self.log("val_loss", self.toy(**inputs)["loss"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
            steps = max(self.trainer.estimated_stepping_batches, 1)  # which begins to read the data
            return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=steps)]

    return Module()


def fit(module, data=None, validation=None, package=lightning, **options):
    torch.manual_seed(3)
    trainer = package.Trainer(**{"max_epochs": 2, "accelerator": "cpu"} | QUIET | options)
    trainer.fit(module, DataLoader(rows(12), 2, shuffle=True) if data is None else data, validation)
    return module


@pytest.mark.parametrize(
    "options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}]
)
def test_a_healthy_fit_is_untouched_and_counted_once(options):
    stock = weights(fit(module_of(lightning), **options))
    with installed():
        assert distance(fit(module_of(lightning), **options), stock) == 0
    steps = 12 // options.get("accumulate_grad_batches", 1)
    assert [report()[key] for key in ("steps", "planned_steps", "samples", "epochs")] == [steps, steps, 24, 2]
    assert (len(os.listdir(os.environ["OBSERVATORY_DIR"])), warnings(), report()["grad_norm"] > 0) == (1, [], True)


@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
def test_one_bad_batch_is_skipped(name):
    package = __import__(name)
    with installed():
        module = fit(module_of(package, spoiled_row(7)), DataLoader(rows(12), 2), package=package, max_epochs=1)
    assert (is_finite(module), finding("nonfinite-gradients")["step"], report()["skipped_steps"]) == (True, 4, 1)


@pytest.mark.parametrize("data", [Batches(), DataLoader(Stream(12), 2)], ids=["batches", "stream"])
def test_data_of_other_kinds(data):
    with installed():
        fit(module_of(lightning), data, max_epochs=1)
    assert (report()["steps"], report()["samples"], warnings()) == (6, 12, [])


def test_evaluations_checkpoints_and_logs(tmp_path):
    options = {"enable_checkpointing": True, "callbacks": ModelCheckpoint(tmp_path), "log_every_n_steps": 1}
    with installed():
        module = fit(module_of(lightning), None, DataLoader(rows(4), 2), logger=CSVLogger(tmp_path), **options)
    assert [line["evaluate"] for line in recorded("evaluate")] == [0, 6, 12]  # the first is the sanity check
    assert ([line["save"] for line in recorded("save")], report()["samples"]) == ([6, 12], 24)
    assert report()["evaluation"]["val_loss"] == pytest.approx(module.trainer.callback_metrics["val_loss"].item())
    assert report()["logged"]["index"] == 5


@pytest.mark.parametrize("data", [DataLoader(rows(12), 2), DataLoader(Stream(12), 2)], ids=["rows", "stream"])
def test_an_epoch_is_as_long_as_lightning_makes_it(data):
    with installed():
        fit(module_of(lightning), data, limit_train_batches=2)
    assert (report()["steps"], report()["epochs"]) == (4, 2)


def test_what_lightning_does_around_a_batch_goes_to_its_phase():
    module, bar, phases = module_of(lightning), TQDMProgressBar(), {}
    hooks = {"transfer_batch_to_device": "data", "on_before_optimizer_step": "optimizer", "on_train_batch_end": "other"}

    def note_phase(owner, name):
        def noted(*args, **kwargs):
            phases[name] = open_runs()[-1].timeline.phase
            return method(*args, **kwargs)

        method = getattr(owner, name)
        setattr(owner, name, noted)

    for name in (*hooks, "lr_scheduler_step"):
        note_phase(module, name)
    note_phase(bar, "get_metrics")
    bar.on_train_epoch_end = lambda *args: None  # which asks for the metrics too
    with installed():
        fit(module, callbacks=bar, enable_progress_bar=True)
    assert phases == hooks | {"lr_scheduler_step": "optimizer", "get_metrics": "log"}


def test_manual_optimization_with_two_optimizers():
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.toys, self.automatic_optimization = torch.nn.ModuleList([Toy(), Toy(spoiled_row(7))]), False

        def training_step(self, inputs, index):
            for toy, optimizer in zip(self.toys, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(toy(**inputs)["loss"])
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(toy.parameters(), 0.1) for toy in self.toys]

    with installed():
        module = fit(Manual(), DataLoader(rows(12), 2), max_epochs=1)
    assert (is_finite(module), report()["steps"], finding("nonfinite-gradients")["step"]) == (True, 6, 4)


def test_the_scripts_own_error_ends_the_run():
    with installed():
        with pytest.raises(KeyError):
            fit(module_of(lightning, lambda model, x, loss: {}[0] if 5 in x else loss), DataLoader(rows(12), 2))
        assert (report()["status"], report()["steps"]) == ("failed", 2)
