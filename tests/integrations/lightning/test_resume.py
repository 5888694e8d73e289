import pytest
import torch
from torch.utils.data import DataLoader, Sampler

import observatory
from tests.support.toys import Toy, distance, finding, findings, rows, warnings, weights

lightning = pytest.importorskip("lightning")
pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("uninstalled")]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.toy = Toy()

    def training_step(self, batch):
        return self.toy(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


class InOrder(Sampler):
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(range(12))


class Stateful:
    def __init__(self):
        self.batches, self.done = list(DataLoader(rows(12), 2)), 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.done %= 6
        while self.done < 6:
            self.done += 1
            yield self.batches[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def fit(folder, loader, step=None):
    """Two epochs of six steps, with a checkpoint after every other step."""
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=2, callbacks=[saving], **quiet)
    trainer.fit(module := Module(), loader(), ckpt_path=step and folder / f"step={step}.ckpt")
    return module


def resumed(folder, loader, step):
    fit(folder, loader)
    stock = fit(folder, loader, step)
    observatory.install(summary=False)
    ours = fit(folder, loader, step)
    assert distance(weights(ours), weights(stock)) == 0
    return ours.toy.seen


def plain():
    return DataLoader(rows(12), 2)


def test_a_resume_in_mid_epoch_is_named_and_not_changed(tmp_path):
    assert resumed(tmp_path, plain, 8) == list(range(8))  # where rows 4 to 11 were due
    found = finding("resume-misplaced")
    assert found["message"].startswith("The checkpoint of step 8 stopped after batch 2 of epoch 2.")
    assert (found["severity"], found["step"], found["corrected"]) == ("warning", 9, False)


@pytest.mark.parametrize(("loader", "step", "first_row"), [(plain, 6, 0), (Stateful, 8, 4)])
def test_a_resume_with_the_right_rows_gets_no_warning(loader, step, first_row, tmp_path):
    assert resumed(tmp_path, loader, step) == list(range(first_row, 12))
    assert finding("resumed")["evidence"] == {"checkpoint_step": step, "epoch": 2}
    assert not warnings()


def test_a_sampler_of_the_users_may_restore_its_own_place(tmp_path):
    resumed(tmp_path, lambda: DataLoader(rows(12), 2, sampler=InOrder()), 8)
    assert finding("resume-misplaced")["severity"] == "info"


def test_a_new_run_is_no_resume(tmp_path):
    observatory.install(summary=False)
    fit(tmp_path, plain)
    assert not findings("resumed")
