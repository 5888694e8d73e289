"""Names 16-bit weights whose updates are rounded away. A sample of them is followed through a few steps."""

import math
from typing import Any

import torch

from observatory.core.patching import Call
from observatory.core.text import counted
from observatory.engine.loop import optimized_parameters
from observatory.engine.order import Stage
from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck
from observatory.guards.checks.readback import Readback
from observatory.guards.checks.weight_sample import Totals, WeightSample, is_coarse
from observatory.probes.batches import tensors_in

_STEPS, _LEAST_STEPS, _TENSORS = 8, 3, 16
_LOST = 0.6  # the share of the gradient, at which a run is said to lose its updates
_ROUNDS_TO_NEAREST = ("torch.optim.", "transformers.", "bitsandbytes.")
# Any other state of a weight's size may keep what was rounded away, as a Kahan sum or a master copy does.
_MOMENTS = ("exp_avg", "max_exp_avg", "momentum", "square_avg", "grad_avg", "exp_inf", "state1", "state2", "sum")
_WHOLE_NAMES = ("m", "v", "variance")
_SLOW_STARTS = ("RAdam", "Adadelta")


class LostUpdates(RunCheck):
    title = "Checking 16-bit updates"

    def on_train_start(self) -> None:
        self._samples: list[WeightSample] = []
        self._totals: Readback | None = None
        self._watched: tuple[int, str, bool] | None = None  # the optimizer: its id, its name, whether it is a known one
        self._rate, self._steps, self._is_done = 0.0, 0, bool(self.loop.step_owner)

    def on_optimizer_change(self) -> None:
        if not self._is_done and any(is_coarse(each) for each in self.loop.model.parameters() if each.requires_grad):
            self.wrap(Stage.OPTIMIZER_STEP, self._optimizer_step, self.optimizer_patches)

    def _optimizer_step(self, call: Call) -> Any:
        if self._totals is None and not self._samples:
            self.guarded(self._begin)
        if self._totals is not None or not self._watched or self._watched[0] != id(self.loop.torch_optimizer):
            if self._totals and self._totals.arrived():
                self.guarded(self._judge)
            return call()
        for sample in self._samples:
            sample.before_update()
        result = call()
        for sample in self._samples:
            sample.after_update()
        self._steps += 1
        if self._steps >= _STEPS:
            self._sum_up()
        return result

    def on_train_end(self) -> None:
        if self._samples and self._steps >= _LEAST_STEPS:
            self._sum_up()
        if self._totals:
            self._judge()

    def on_dry_run_end(self) -> None:
        """The warmup is not over. But Adam changes a weight by about its rate at most, and its peak is known."""
        optimizer = self.loop.torch_optimizer
        if self._is_done or self._watched or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return
        peak = max(_peak(group) for group in optimizer.param_groups)
        if (samples := self._chosen()) and not self.loop.user_code.in_optimizer_step():
            lost = sum(each.size * each.share_too_large_for(peak) for each in samples) / sum(e.size for e in samples)
            if lost >= _LOST:
                message = f"{lost:.0%} of the 16-bit weights are too large for an update of {peak:.2g} to change them."
                self.report("updates-lost", message, NOTHING_CHANGED, share=lost, learning_rate=peak)

    def _chosen(self) -> list[WeightSample]:
        """At even distances over all elements, so that a large tensor counts for more."""
        weights = [each for each in optimized_parameters(self.loop) if each.requires_grad and is_coarse(each)]
        total, passed, samples = sum(weight.numel() for weight in weights), 0, []
        for weight in weights:
            before, passed = passed, passed + weight.numel()
            if hits := round(passed * _TENSORS / total) - round(before * _TENSORS / total):
                samples.append(WeightSample(weight, hits * total / _TENSORS))
        return samples

    def _begin(self) -> None:
        """Once the rate has stopped rising."""
        optimizer = self.loop.torch_optimizer
        groups = getattr(optimizer, "param_groups", [])
        if self.loop.global_step < self.loop.warmup_steps:
            return
        if not groups or not all(isinstance(group.get("lr"), int | float) for group in groups):
            self._finish()
            return
        before, self._rate = self._rate, max(group["lr"] for group in groups)
        if not max(map(_peak, groups)) / 2 < self._rate <= before:
            return
        if self._may_compensate(optimizer):
            self._finish()
        elif samples := self._chosen():
            is_known = f"{type(optimizer).__module__}.".startswith(_ROUNDS_TO_NEAREST)
            self._samples, self._watched = samples, (id(optimizer), type(optimizer).__name__, is_known)

    def _may_compensate(self, optimizer: Any) -> bool:
        """Or has a warmup of its own."""
        options = (key for group in optimizer.param_groups for key, value in group.items() if "warmup" in key and value)
        if type(optimizer).__name__ in _SLOW_STARTS or any(options):
            return True
        beside = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups", "defaults")]
        weights = [each for each in optimized_parameters(self.loop) if is_coarse(each) and each.numel() > 1]
        states = ((weight, key, value) for weight in weights for key, value in optimizer.state.get(weight, {}).items())
        kept = [
            key
            for weight, key, value in states
            if torch.is_tensor(value) and value.numel() == weight.numel()
            if not (str(key).startswith(_MOMENTS) or key in _WHOLE_NAMES)
        ]
        return bool(kept) or any(each.numel() > 1 for each in tensors_in([beside, *map(vars, weights)]))

    def _sum_up(self) -> None:
        device, samples, self._samples = self.loop.device, self._samples, []
        totals = torch.stack([sample.totals().to(device) for sample in samples]).sum(0)
        self._totals = Readback(totals, self.run.timeline.device)

    def _judge(self) -> None:
        assert self._totals and self._watched
        totals, (_, name, is_known) = Totals(*self._totals.read()), self._watched
        self._finish()
        lost = totals.lost_gradient / totals.gradient if totals.gradient else math.nan
        is_known = is_known and not self.loop.user_code.in_optimizer_step()
        if lost >= _LOST and (is_known or totals.rules_out_stochastic_rounding):
            self.report(
                "updates-lost",
                f"In {counted(self._steps, 'step')} of {name} at a rate of {self._rate:.2g}, {lost:.0%} of the "
                "gradient went to weights that never changed. In 16 bits such small updates are rounded away.",
                NOTHING_CHANGED,
                share=lost,
                learning_rate=self._rate,
            )

    def _finish(self) -> None:
        self._is_done, self._totals = True, None
        self.optimizer_patches.undo()


def _peak(group: dict[str, Any]) -> float:
    """Schedulers leave it in the group."""
    return max(float(group[key]) for key in ("lr", "initial_lr", "max_lr") if isinstance(group.get(key), int | float))
