"""Names trainable parameters that get no gradient, or never change."""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from observatory.core.patching import Call
from observatory.core.text import counted, listed
from observatory.engine.loop import optimized_parameters
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.probes.shards import is_dtensor, whole_size

# An expert, or a layer under LayerDrop, may rightly wait some steps for its first gradient.
PATIENCE = 50
# A LoRA matrix moves only after its partner has, and the first step of a warmup has a rate of 0.
LEAST_STEPS = 3
_LOOK_EVERY = 8  # steps, for those that have become trainable
_HEAD = 256
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Thawed(NamedTuple):
    weight: nn.Parameter
    fingerprint: torch.Tensor
    since: int  # updates

    @property
    def is_unchanged(self) -> bool:
        return self.weight.requires_grad and torch.equal(_fingerprint(self.weight), self.fingerprint)


class ParameterWatch(TrainingPlugin):
    title = "Watching the parameters"
    only_when_sampled = ("on_step_start",)

    def on_train_start(self) -> None:
        self._waiting: dict[str, nn.Parameter] = {}
        self._before: dict[str, tuple[nn.Parameter, torch.Tensor]] = {}
        self._known: dict[str, nn.Parameter] | None = None  # the trainable ones, where later ones are looked for
        self._thawed: dict[str, _Thawed] = {}
        self._real_steps = self._next_look = 0
        self._idle_steps: Counter[int] = Counter()  # by group: real steps in which its own rate was 0
        trained = {name: weight for name, weight in self.loop.model.named_parameters() if _can_learn(weight)}
        if self.loop.strategy.steps_in_backward:
            self._waiting = trained
            for name, weight in trained.items():
                hook = weight.register_post_accumulate_grad_hook(functools.partial(self._got_gradient, name))
                self.train_patches.on_undo(hook.remove)
            return
        if self.loop.step_owner:
            return
        if self.loop.strategy.is_sharded:  # one shard may rightly stay as it is
            self._waiting = {name: weight for name, weight in trained.items() if is_dtensor(weight)}
        else:
            self._waiting = trained
            self._before = {name: (w, _fingerprint(w)) for name, w in trained.items() if not is_lazy(w)}
            self._known = dict(trained)
        self.wrap(Stage.LOAD_BEST_MODEL, self._load_best_model, self.train_patches)
        self._due = self.loop.warmup_steps + PATIENCE

    def on_optimizer_change(self) -> None:
        self._forget_removed()
        if (self._waiting or self._before) and not self.loop.strategy.steps_in_backward:
            self.wrap(Stage.OPTIMIZER_STEP, self._optimizer_step, self.optimizer_patches)

    def _forget_removed(self) -> None:
        """A layer that the script has taken out of the model must not be kept alive."""
        present = set(map(id, self.loop.model.parameters()))
        self._waiting = {name: weight for name, weight in self._waiting.items() if id(weight) in present}
        self._before = {name: kept for name, kept in self._before.items() if id(kept[0]) in present}
        self._thawed = {name: each for name, each in self._thawed.items() if id(each.weight) in present}
        self._known = self._known and {name: weight for name, weight in self._known.items() if id(weight) in present}

    def _got_gradient(self, name: str, weight: torch.Tensor) -> None:
        self._waiting.pop(name, None)

    def _optimizer_step(self, call: Call) -> Any:
        if self._waiting:
            self._waiting = {name: weight for name, weight in self._waiting.items() if weight.grad is None}
        if self._before:
            rates = [group.get("lr") for group in self.loop.optimizer.param_groups]
            idle = [index for index, rate in enumerate(rates) if isinstance(rate, int | float) and rate == 0]
            if len(idle) < len(rates):
                self._real_steps += 1
                self._idle_steps.update(idle)
        return call()

    def on_step_start(self) -> None:
        """Trainer's optimizer holds only what was trainable at the start."""
        if self._known is None or (updates := self.steps.tracker.updates) < self._next_look:
            return
        self._next_look = updates + _LOOK_EVERY
        self._forget_removed()
        for name, weight in self.loop.model.named_parameters():
            if self._known.get(name) is not weight and _can_learn(weight) and not is_lazy(weight):
                self._known[name], self._thawed[name] = weight, _Thawed(weight, _fingerprint(weight), updates)
        self._name_thawed(PATIENCE)

    def on_step_end(self) -> None:
        updates = self.steps.tracker.updates
        if self._waiting and updates >= PATIENCE:
            self._name_without_gradient()
        if self._before and updates >= self._due:
            self._name_unchanged()
        if not (self._waiting or self._before):
            self.optimizer_patches.undo()
            self.train_patches.undo()
            self.mute("on_step_end")

    def _load_best_model(self, call: Call) -> Any:
        """The best may be the checkpoint that this run began with."""
        self.guarded(self.on_train_end)
        return call()

    def on_train_end(self) -> None:
        if self.steps.tracker.updates:
            self._name_without_gradient()
            self._name_unchanged()
            self._name_thawed(LEAST_STEPS)
            self._name_overflowed()

    def _name_thawed(self, least_steps: int) -> None:
        updates = self.steps.tracker.updates
        due = {name: each for name, each in self._thawed.items() if updates - each.since >= least_steps}
        if not due:
            return
        self._thawed = {name: each for name, each in self._thawed.items() if name not in due}
        outside = set(self.loop.model.parameters()) - set(optimized_parameters(self.loop))
        left_out = {name: each for name, each in due.items() if each.weight in outside and each.is_unchanged}
        if left_out:
            self._name(
                "parameters-unchanged",
                "never changed",
                {name: each.weight for name, each in left_out.items()},
                " They were unfrozen or added in mid-run, and the optimizer does not hold them.",
                advice="Build the optimizer with all parameters that will be trained (`optimizers` in Trainer).",
            )

    def _name_without_gradient(self) -> None:
        waiting, self._waiting = self._waiting, {}
        before = {name: self._before.pop(name)[1] for name in waiting if name in self._before}
        # One that has changed is trained where we do not look, as by a hook within the backward pass.
        changed = {name for name, old in before.items() if not torch.equal(_fingerprint(waiting[name]), old)}
        if names := [name for name, weight in waiting.items() if weight.requires_grad and name not in changed]:
            on_meta = any(waiting[name].is_meta for name in names)
            self._name(
                "parameters-without-gradient",
                "got no gradient",
                {name: waiting[name] for name in names},
                " They are on the meta device, where accelerate's offload keeps them for inference only." * on_meta,
                advice='Load the model without device_map="auto" offload, or train fewer layers.' if on_meta else None,
            )

    def _unchanged(self) -> dict[str, nn.Parameter]:
        before = self._before.items()
        return {name: w for name, (w, old) in before if w.requires_grad and torch.equal(_fingerprint(w), old)}

    def _name_left_out(self, weights: dict[str, nn.Parameter]) -> None:
        self._name("parameters-unchanged", "never changed", weights, " The optimizer does not hold them.")

    def _name_unchanged(self) -> None:
        same, before, self._before = self._unchanged(), self._before, {}
        optimized = set(optimized_parameters(self.loop))
        if left_out := {name: weight for name, weight in same.items() if weight not in optimized}:
            self._name_left_out(left_out)
        if self._real_steps >= LEAST_STEPS:
            self._name_only_decayed({name: weight for name, (weight, _) in before.items() if name not in same})
        stuck = {name: weight for name, weight in same.items() if weight in optimized}
        if resting := self._without_a_rate(stuck):
            self._name("parameters-unchanged", "never changed", resting, " Their group's rate was 0.", severity="info")
            stuck = {name: weight for name, weight in stuck.items() if name not in resting}
        never_had_a_rate = not self._real_steps and self.steps.tracker.updates >= LEAST_STEPS
        if not stuck or (self._real_steps < LEAST_STEPS and not never_had_a_rate):
            return
        coarse = any(weight.itemsize < 4 for weight in stuck.values())
        cause = " In 16 bits an update below the weight's precision is rounded away." * coarse
        cause = " The learning rate was 0 all the while." if never_had_a_rate else cause
        # A bias that the loss does not depend on, such as that of attention's keys, rightly stays as it is.
        harmless = not coarse and len(stuck) < len(before) / 2 and all(w.dim() <= 1 for w in stuck.values())
        self._name("parameters-unchanged", "never changed", stuck, cause, severity="info" if harmless else None)

    def _without_a_rate(self, weights: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        """A rate of 0 for some groups alone is a way to freeze them, for good or for a while."""
        groups = self.loop.optimizer.param_groups
        idle = [index for index, steps in self._idle_steps.items() if self._real_steps - steps < LEAST_STEPS]
        resting = {weight for index, group in enumerate(groups) if index in idle for weight in group["params"]}
        return {name: weight for name, weight in weights.items() if weight in resting}

    def _name_only_decayed(self, changed: dict[str, nn.Parameter]) -> None:
        """Weight decay changes a weight that learns nothing."""
        moments = "exp_avg", "exp_avg_sq"  # the first forgets soon, and the second can underflow
        flat = {name: w for name, w in changed.items() if all(self._largest(w, moment) == 0 for moment in moments)}
        if flat := {name: weight for name, weight in flat.items() if weight.requires_grad}:
            self._name("parameters-unchanged", "learned nothing", flat, " All their gradients were 0.")

    def _name_overflowed(self) -> None:
        known, self._known = self._known or {}, None
        if stopped := {
            name: weight for name, weight in known.items() if self._largest(weight, "exp_avg_sq") == math.inf
        }:
            self._name(
                "parameters-unchanged",
                "stopped training, wholly or in part,",
                stopped,
                " A huge gradient made the optimizer's second moment infinite, so that their updates are 0.",
                advice="Clip the gradients, and keep the weights in float32.",
            )

    def _largest(self, weight: nn.Parameter, moment: str) -> float | None:
        """By size, in that moment of Adam's state."""
        value = getattr(self.loop.torch_optimizer, "state", {}).get(weight, {}).get(moment)
        is_plain = type(value) is torch.Tensor and value.is_floating_point() and value.layout == torch.strided
        if not is_plain or value.itemsize < 2 or value.is_meta or not value.numel():
            return None
        return float(torch.stack(torch.aminmax(value)).abs().max())

    def _name(self, code: str, fault: str, weights: dict[str, nn.Parameter], cause: str, **options: Any) -> None:
        steps, names = self.steps.tracker.updates, list(weights)
        self.report(
            code,
            f"{counted(len(names), 'trainable tensor')} {fault} in {counted(steps, 'step')}: {listed(names)}.{cause}",
            "Nothing was changed.",
            parameters=names[:100],
            elements=sum(map(whole_size, weights.values())),
            **options,
        )


def _can_learn(weight: nn.Parameter) -> bool:
    """Not an empty one. ZeRO 3 leaves each one empty, and keeps its size beside it."""
    return weight.requires_grad and (is_lazy(weight) or whole_size(weight) > 0)


def _fingerprint(weight: torch.Tensor) -> torch.Tensor:
    """The sum of its bit patterns, which sees a change anywhere, and its first elements, lest changes cancel."""
    if weight.is_meta or weight.is_sparse or weight.itemsize not in _INTEGERS:
        return torch.empty(0) if weight.is_meta else torch.tensor(float("nan"))
    bits = weight.detach().reshape(-1).view(_INTEGERS[weight.itemsize])
    return torch.cat([bits.sum(dtype=bits.dtype).reshape(1), bits[:_HEAD]]).cpu()
