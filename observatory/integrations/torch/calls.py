"""The calls of torch that a hand-written loop is followed through."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from observatory.compat.data_parallel import REPLICATE
from observatory.compat.loops import SCALE_GRADIENTS, TOTAL_NORM, LoaderIterator
from observatory.core.patching import Call, Patches, without_hooks
from observatory.integrations.torch import pretrained
from observatory.integrations.torch.epochs import Epoch
from observatory.integrations.torch.script import following, saving, script, timed_as

_epochs: weakref.WeakKeyDictionary[Any, tuple[Epoch, Call]] = weakref.WeakKeyDictionary()


def hook(patches: Patches) -> None:
    patches.wrap_class(DataLoader, "__iter__", _iterate)
    patches.wrap_class(LoaderIterator, "__next__", _next)
    patches.wrap_class(torch.Tensor, "backward", following("backward", begins=True))
    patches.wrap_class(torch.amp.GradScaler, "scale", following("scale", begins=True))
    patches.wrap_class(torch.amp.GradScaler, "step", following("scaled_step"))
    patches.wrap_class(AveragedModel, "update_parameters", timed_as("optimizer"))
    patches.wrap_function(clip_grad, TOTAL_NORM, following("total_norm"))
    patches.wrap_function(clip_grad, SCALE_GRADIENTS, following("clip"))
    patches.wrap_function(torch, "save", _save)
    patches.wrap_class(torch.nn.Module, REPLICATE, _replicate)
    pretrained.hook(patches)


def step(call: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call(optimizer, *args, **kwargs)
    script.expect_training(optimizer)
    return script.follow("step", call, optimizer, *args, **kwargs)


def end(epoch: Epoch, is_exhausted: bool = False) -> None:
    script.follow("end_epoch", _nothing, epoch, is_exhausted)
    epoch.is_over = True


def _save(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """One tensor is no checkpoint, and pickling any tensor comes here too."""
    if args and isinstance(args[0], torch.Tensor | torch.TypedStorage | torch.UntypedStorage):
        return call(*args, **kwargs)
    return saving(call, *args, **kwargs)


def _replicate(call: Call, module: Any) -> Any:
    """DataParallel copies a module's attributes, and our hooks among them would call the original."""
    replica = call(module)
    attributes: dict[str, Any] = replica.__dict__
    plain = without_hooks(attributes)
    attributes.clear()
    attributes.update(plain)
    return replica


def _nothing(*args: object) -> None:
    return None


def _iterate(call: Call, loader: Any) -> Any:
    if torch.compiler.is_compiling() or (script.loop and script.loop.is_open and script.loop.is_busy):
        return call(loader)
    if torch.is_grad_enabled():
        script.expect_training(loader=loader)
    epoch = Epoch(loader)
    iterator = script.follow("start_epoch", lambda epoch: call(loader), epoch)
    if isinstance(iterator, LoaderIterator):
        if earlier := _epochs.get(iterator):  # with persistent workers it serves again
            earlier[1]()
        finalizer = weakref.finalize(iterator, end, epoch)  # the script has left its `for`
        finalizer.atexit = False
        _epochs[iterator] = epoch, finalizer
    else:
        end(epoch)
    return iterator


def _next(call: Call, iterator: Any) -> Any:
    if torch.compiler.is_compiling() or script.loop is None or (known := _epochs.get(iterator)) is None:
        return call(iterator)
    if batches := script.follow("fetch", functools.partial(_take, call), iterator, known[0]):
        return batches[0]
    end(known[0], is_exhausted=True)
    raise StopIteration


def _take(advance: Call, iterator: Iterator[Any], epoch: Epoch) -> list[Any]:
    try:
        return [advance(iterator)]
    except StopIteration:
        return []


def batches_of(iterator: Iterator[Any], epoch: Epoch) -> Iterator[Any]:
    """For a loader whose own iterator is a generator."""
    take = functools.partial(_take, next)
    try:
        while batches := script.follow("fetch", take, iterator, epoch):
            yield batches.pop()
        end(epoch, is_exhausted=True)
    finally:
        end(epoch)
