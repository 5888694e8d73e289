"""Training loops as people write them by hand. None mentions Observatory."""

import contextlib

import torch
from torch.utils.data import DataLoader

import observatory


@contextlib.contextmanager
def installed(**settings):
    observatory.install(**settings)
    try:
        yield
    finally:
        observatory.uninstall()


def spoiled_row(number):
    return lambda model, x, loss: loss * float("nan") if number in x else loss


def is_finite(*models):
    return all(weight.isfinite().all() for model in models for weight in model.parameters())


def torch_loop(model, data, *, epochs=1, accumulate=1, clip=None, scaler=None, after_step=None, **loading):
    torch.manual_seed(3)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-2), scaler or torch.amp.GradScaler(enabled=False)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
    loader, step = DataLoader(data, batch_size=2, **loading), 0
    for _ in range(epochs):
        for index, inputs in enumerate(loader, 1):
            scaler.scale(model(**inputs)["loss"] / accumulate).backward()
            if index % accumulate == 0:
                if clip:
                    scaler.unscale_(optimizer)
                    clip(model.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                optimizer.zero_grad()
                step += 1
                if after_step:
                    after_step(step)
    return model


def accelerate_loop(model, data, *, epochs=1, accumulate=1, after_step=None, scaler=None, shuffle=True, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=accumulate, **options)
    accelerator.scaler = scaler
    torch.manual_seed(3)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)
    loader, step = DataLoader(data, batch_size=2, shuffle=shuffle), 0
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for _ in range(epochs):
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**inputs)["loss"])
                if accelerator.sync_gradients:
                    if scaler:  # accelerate does this only in fp16
                        scaler.unscale_(optimizer.optimizer)
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            step += accelerator.sync_gradients
            if after_step and accelerator.sync_gradients:
                after_step(step, accelerator, model)
    return accelerator.unwrap_model(model)
