"""The same small job in each kind of loop. `after_step(step)` runs after each update."""

import tempfile

import torch
from torch.utils.data import DataLoader

import observatory
from tests.support.toys import AfterStep, Toy, rows, trained


def nothing(step):
    pass


def with_trainer(after_step=nothing, steps=4, out=None, spoil=None, **settings):
    trained(Toy(spoil), rows(2 * steps), AfterStep(lambda step, _: after_step(step)), ours=settings, out=out)


def with_torch(after_step=nothing, steps=4, out=None, spoil=None, **settings):
    observatory.install(**settings)
    try:
        optimizer = torch.optim.AdamW((model := Toy(spoil)).parameters(), lr=0.01)
        for step, batch in enumerate(DataLoader(rows(2 * steps), batch_size=2), 1):
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(step)
    finally:
        observatory.uninstall()


def with_accelerate(after_step=nothing, steps=4, out=None, spoil=None, config=None, **settings):
    from accelerate import Accelerator

    observatory.install(**settings)
    try:
        accelerator, model = Accelerator(cpu=True, project_dir=out and str(out)), Toy(spoil)
        optimizer, loader = torch.optim.AdamW(model.parameters(), lr=0.01), DataLoader(rows(2 * steps), batch_size=2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        accelerator.init_trackers("project", config)
        for step, batch in enumerate(loader, 1):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            after_step(step)
    finally:
        observatory.uninstall()


def with_lightning(after_step=nothing, steps=4, out=None, spoil=None, config=None, **settings):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = Toy(spoil)
            self.hparams.update(config or {})

        def training_step(self, batch):
            return self.toy(**batch)["loss"]

        def on_train_batch_end(self, *_):
            after_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    observatory.install(**settings)
    try:
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, default_root_dir=out or tempfile.mkdtemp(), **quiet
        )
        trainer.fit(Module(), DataLoader(rows(2 * steps), batch_size=2))
    finally:
        observatory.uninstall()


LOOPS = [with_trainer, with_torch, with_accelerate, with_lightning]
