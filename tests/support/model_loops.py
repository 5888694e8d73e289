"""Any model and data in each kind of loop, in their given order. `optimizer` makes one from the parameters."""

import contextlib
import tempfile

import torch
from torch.utils.data import DataLoader

import observatory
from tests.support.toys import trained


@contextlib.contextmanager
def installed():
    observatory.install(summary=False)
    try:
        yield
    finally:
        observatory.uninstall()


def in_trainer(model, data, optimizer):
    trained(model, data, init={"optimizers": (optimizer(model.parameters()), None)}, lr_scheduler_type="constant")


def in_torch(model, data, optimizer, after_step=lambda step, optimizer: None):
    with installed():
        optimizer, loader = optimizer(model.parameters()), DataLoader(data, batch_size=2)
        for step, batch in enumerate(loader, 1):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(step, optimizer)


def in_accelerate(model, data, optimizer):
    from accelerate import Accelerator

    with installed():
        accelerator, optimizer = Accelerator(cpu=True), optimizer(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=2))
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def in_lightning(model, data, optimizer, metrics=None, **options):
    """With `metrics(outputs)` it validates on the same data."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            self.log("loss", loss := self.net(**batch)["loss"])
            return loss

        def validation_step(self, batch):
            self.log_dict(metrics(self.net(**batch)))

        def configure_optimizers(self):
            return optimizer(model.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with installed():
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, default_root_dir=tempfile.mkdtemp(), **quiet | options
        )
        trainer.fit(Module(), DataLoader(data, batch_size=2), metrics and DataLoader(data, batch_size=2))


def adam(rate=1e-2):
    return lambda parameters: torch.optim.AdamW([weight for weight in parameters if weight.requires_grad], rate)


OTHER_LOOPS = [in_torch, in_accelerate, in_lightning]
