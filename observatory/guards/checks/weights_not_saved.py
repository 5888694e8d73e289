"""Names weights that were trained, or drawn at random, and that an adapter's folder does not hold."""

import functools
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from observatory.compat.checkpoint_origin import without_wrappers
from observatory.compat.torch import is_persistent
from observatory.core.findings import Finding, finding
from observatory.core.patching import Call, Patches
from observatory.core.text import counted, listed
from observatory.engine.loop import optimized_parameters
from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck
from observatory.guards.checks.new_layers import new_layers
from observatory.guards.checks.readback import checksum, has_checksum
from observatory.guards.checks.weight_files import SUFFIXES, stored_in
from observatory.probes.batches import tensors_in
from observatory.probes.outputs import OutputHook
from observatory.runtime import ambient

_CODE = "weights-not-saved"
_USE_STEPS = 3  # in which a new layer must have reached the loss
_TRAINERS_OWN = ("optimizer", "scheduler", "rng_state", "scaler", "training_args")


class _Needed(NamedTuple):
    """A tensor outside the adapter that a reloaded model cannot do without."""

    names: list[str]  # several, if it is tied
    shape: tuple[int, ...]
    is_new: bool  # or else trained


class AdapterSaves(NamedTuple):
    """Shared by a loop that knows how the run will be saved."""

    is_adapter_alone: bool


class UnsavedWeights(RunCheck):
    """Only a real save is proof, since a script may merge its adapter, or keep the rest in a file of its own."""

    title = "Checking the adapter's files"

    def on_train_start(self) -> None:
        self._saved_to: Path | None = None
        self._is_judged, self._began = False, time.time()
        self._use_hooks, self._used, self._before = Patches(), set[nn.Module](), dict[torch.Tensor, torch.Tensor]()
        self._save_hook = Patches()
        for patches in (self._use_hooks, self._save_hook):
            self.train_patches.on_undo(patches.undo)
        holders = (module for module in self.loop.model.modules() if hasattr(type(module), "save_pretrained"))
        self._model: Any = next((each for each in holders if getattr(each, "peft_config", None)), None)
        if self._model is None or self.loop.strategy.is_sharded or self.loop.strategy.rank:
            self._model = None
            self.mute("on_step_start")
            return
        for tensor in self._outside_adapter():
            if (tensor.requires_grad or not isinstance(tensor, nn.Parameter)) and has_checksum(tensor):
                self._before[tensor] = checksum(tensor).cpu()
        base = getattr(self._model, "get_base_model", lambda: self._model)()
        for layer in new_layers(base) if hasattr(base, "base_model_prefix") else ():
            if (hooks := OutputHook(self._after_new_layer).register(layer)) is not None:
                self._use_hooks.on_undo(functools.partial(OutputHook.remove, hooks))
        _after_saving(self._model, self._save_hook, self._on_saved)

    def _after_new_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        """Many a model computes a pooled output that the loss ignores."""
        if torch.compiler.is_compiling() or not (outputs := tensors_in(output)):
            return
        if outputs[0].requires_grad:
            outputs[0].register_hook(lambda _: self._used.add(layer))
        elif torch.is_grad_enabled():  # it lies before all that trains
            self._used.add(layer)

    def _on_saved(self, folder: Path) -> None:
        if self.steps.tracker.updates and not self._is_judged:
            self._saved_to = folder
            self.listen_at_every_step("on_step_start")

    def on_step_start(self) -> None:
        """Not within the save, after which the script may write more."""
        if self.steps.tracker.updates >= _USE_STEPS:
            self._use_hooks.undo()
            self.mute("on_step_start")
        if folder := self._saved_to:
            self._saved_to, self._is_judged = None, True
            if found := _judge(folder, self._needed(), self._own_names(), self._began):
                self.loop.report(found)

    def on_train_end(self) -> None:
        if self._model is not None:
            self.on_step_start()
            self._save_hook.undo()
            if not self._is_judged and (needed := self._needed()):
                _await_save(
                    self._model, functools.partial(_judge, needed=needed, own=self._own_names(), since=self._began)
                )

    def on_dry_run_end(self) -> None:
        if self._model is None or self._is_judged or self._saved_to:
            return
        self._is_judged, saves = True, self.find(AdapterSaves)
        if missing := [each for each in self._needed() if not self._is_saved_by_peft(each)]:
            is_sure = bool(saves and saves.is_adapter_alone)
            self.loop.report(_finding("A saved adapter will lack", missing, is_sure))

    def _is_saved_by_peft(self, needed: _Needed) -> bool:
        configs = self._model.peft_config.values()
        targets = [getattr(config, "target_modules", None) or () for config in configs]
        return any(
            (name.endswith("bias") and any(getattr(config, "bias", "none") != "none" for config in configs))
            or any(layer in name and any(layer in each for each in targets) for layer in ("embed_tokens", "lm_head"))
            or any(f".{layer}." in name for config in configs for layer in getattr(config, "modules_to_save", ()) or ())
            for name in needed.names
        )

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        buffers = [
            (f"{path}.{name}".lstrip("."), buffer)
            for path, module in self._model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name) and buffer.is_floating_point()  # such as BatchNorm's statistics
        ]
        return [*self._model.named_parameters(remove_duplicate=False), *buffers]

    def _is_adapters(self, name: str) -> bool:
        """peft keeps each of its tensors under the adapter's name, but for those of adaption prompts."""
        return not self._model.peft_config.keys().isdisjoint(name.split(".")) or ".adaption_" in name

    def _outside_adapter(self) -> dict[torch.Tensor, list[str]]:
        tensors, names = self._tensors(), dict[torch.Tensor, list[str]]()
        adapters = {tensor for name, tensor in tensors if self._is_adapters(name)}
        for name, tensor in tensors:
            if tensor not in adapters and not nn.parameter.is_lazy(tensor):
                names.setdefault(tensor, []).append(without_wrappers(name))
        return names

    def _own_names(self) -> set[str]:
        """The keys in a file that stand for no other tensor."""
        unnamed = {*self._model.peft_config, "modules_to_save"}
        parts = (without_wrappers(name).split(".") for name, _ in self._tensors())
        return {".".join(part for part in each if part not in unnamed) for each in parts}

    def _needed(self) -> list[_Needed]:
        new, needed = {layer.weight for layer in self._used}, []
        optimized = {weight for weight in optimized_parameters(self.loop) if weight.requires_grad}
        for tensor, names in self._outside_adapter().items():
            before = self._before.get(tensor)
            is_trained = tensor in optimized if before is None else bool(checksum(tensor).cpu() != before)
            if is_trained or tensor in new:
                needed.append(_Needed(names, tuple(tensor.shape), not is_trained))
        return needed


def _after_saving(model: nn.Module, patches: Patches, listener: Callable[[Path], object]) -> None:
    """On its class, so that a copy or a pickle of the model is as on stock."""
    attributes = id(vars(model))  # which a loop's stand-in shares with the script's model

    def save_pretrained(call: Call, saved: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(saved, *args, **kwargs)
        folder = args[0] if args else kwargs.get("save_directory")
        if id(vars(saved)) == attributes and isinstance(folder, str | os.PathLike):
            ambient.observing(UnsavedWeights.title, listener, Path(folder))
        return result

    patches.wrap_class(type(model), "save_pretrained", save_pretrained)


def _await_save(model: nn.Module, judge: Callable[[Path], Finding | None]) -> None:
    """For a run whose only save comes after its end. The hook goes with that save, or with the model."""
    patches = Patches()
    undo = weakref.finalize(next(model.children()), patches.undo)  # the model itself may be a loop's stand-in

    def on_saved(folder: Path) -> None:
        undo()
        if found := judge(folder):
            ambient.tell(found)
            ambient.flush()

    _after_saving(model, patches, on_saved)


def _judge(folder: Path, needed: list[_Needed], own: set[str], since: float) -> Finding | None:
    """A tensor may be stored under any name, so one of its shape that stands for no other counts too."""
    adapters = [file for file in folder.glob("**/adapter_model.*") if file.suffix in SUFFIXES] if needed else []
    if not adapters:
        return None
    beside = (file for file in (*folder.rglob("*"), *folder.parent.glob("*")) if file.suffix in SUFFIXES)
    others = [file for file in beside if file not in adapters and not file.name.startswith(_TRAINERS_OWN)]
    try:
        files = [*adapters, *(file for file in others if file.stat().st_mtime >= since - 1)]
        stored = [each for file in files for each in stored_in(file)]
    except Exception:  # a file that cannot be read may hold anything
        return None
    names = {without_wrappers(each.name) for each in stored}
    spare = Counter(
        each.shape for each in stored if without_wrappers(each.name) not in own and "lora_" not in each.name
    )
    missing = []
    for each in (each for each in needed if names.isdisjoint(each.names)):
        spare[each.shape] -= 1
        missing += [each] * (spare[each.shape] < 0)
    return _finding(f"The adapter in {folder.name} lacks", missing, True) if missing else None


def _finding(subject: str, missing: list[_Needed], is_sure: bool) -> Finding:
    names = {
        is_new: [each.names[0].removeprefix("base_model.model.") for each in missing if each.is_new == is_new]
        for is_new in (False, True)
    }
    kinds = {False: "changed in training", True: "the base checkpoint lacks too, and each load draws anew"}
    parts = [f"{counted(len(own), 'tensor')} that {kinds[kind]} ({listed(own)})" for kind, own in names.items() if own]
    return finding(
        _CODE,
        None,
        f"{subject} {' and '.join(parts)}. Loaded onto its base model, it is not the model that was trained.",
        NOTHING_CHANGED,
        severity=None if is_sure else "info",
        tensors=[*names[False], *names[True]][:100],
    )
