"""One small job in each kind of loop. `ours` is False for the stock run, or Observatory's settings."""

import contextlib
import os
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import observatory
from tests.support import toys


class Denoiser(torch.nn.Module):
    """A UNet that draws its own noise, so a step that is run twice shows in the weights. It takes `toys.pictures`."""

    def __init__(self, widths=(16, 32)):
        super().__init__()
        from diffusers import UNet2DModel

        torch.manual_seed(0)
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        self.unet = UNet2DModel(block_out_channels=widths, layers_per_block=1, norm_num_groups=8, dropout=0.1, **blocks)

    def forward(self, x, labels=None):
        noise, times = torch.randn_like(x), torch.randint(1000, (len(x),), device=x.device)
        return {"loss": torch.nn.functional.mse_loss(self.unet(x + noise, times).sample, noise)}

    def gradient_checkpointing_enable(self, *args, **kwargs):
        self.unet.enable_gradient_checkpointing()


@contextlib.contextmanager
def installed(ours):
    torch.manual_seed(3)
    if ours is not False:
        observatory.install(**{"summary": False} | ours)
    try:
        yield
    finally:
        observatory.uninstall()


def _no_hook(step):
    pass


def _adamw(weights):
    return torch.optim.AdamW(weights, 1e-2)


def in_trainer(model, data, batch, ours, after_step=_no_hook, optimizer=None, **options):
    if optimizer:
        model.to(torch.accelerator.current_accelerator())
        options["init"] = {"optimizers": (optimizer(model.parameters()), None)}
    callback = toys.AfterStep(lambda step, _: after_step(step))
    ours = ours if ours is False else {"summary": False} | ours
    return toys.weights(toys.trained(model, data, callback, batch=batch, ours=ours, optim="adamw_torch", **options))


def in_accelerate(model, data, batch, ours, after_step=_no_hook, optimizer=_adamw):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    with installed(ours), mock.patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="no"):
        accelerator = Accelerator()
        optimizer = optimizer(model.to(accelerator.device).parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch))
        for step, inputs in enumerate(loader, 1):
            accelerator.backward(model(**inputs)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            after_step(step)
    return toys.weights(model)


def in_torch(model, data, batch, ours, after_step=_no_hook, optimizer=_adamw):
    device = torch.accelerator.current_accelerator()
    with installed(ours):
        optimizer = optimizer(model.to(device).parameters())
        for step, inputs in enumerate(DataLoader(data, batch), 1):
            model(**{name: value.to(device) for name, value in inputs.items()})["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            after_step(step)
    return toys.weights(model)


def in_lightning(model, data, batch, ours, after_step=_no_hook, optimizer=_adamw):
    import lightning
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class AnyDevice(CPUAccelerator):
        def setup_device(self, device):
            pass

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, inputs, index):
            return self.model(**inputs)["loss"]

        def on_train_batch_end(self, outputs, inputs, index):
            after_step(index + 1)

        def configure_optimizers(self):
            return optimizer(self.parameters())

    strategy = SingleDeviceStrategy(torch.device(torch.accelerator.current_accelerator().type, 0), AnyDevice())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with installed(ours):
        trainer = lightning.Trainer(strategy=strategy, max_epochs=1, gradient_clip_val=1.0, **quiet)
        trainer.fit(Module(), DataLoader(data, batch))
    return toys.weights(model)


LOOPS = {"Trainer": in_trainer, "Accelerate": in_accelerate, "torch": in_torch, "Lightning": in_lightning}
