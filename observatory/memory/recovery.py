"""Carries a step past an out-of-memory error: rewinds it, applies the next remedy, and runs it again."""

import functools
from typing import Any

from observatory.compat.torch import TOTAL_NORM_FUNCTIONS, forget_unscaling
from observatory.core.patching import Call, Patches, temporarily
from observatory.engine.order import Stage
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies.paged_optimizer import PagedOptimizer, load_on_host
from observatory.memory.remedies.remedy import UNAFFECTED
from observatory.memory.remedies.streaming import Streamer
from observatory.memory.replay import StepReplay
from observatory.memory.rescues import Rescues
from observatory.memory.retry import until_it_fits
from observatory.memory.state import StepRecovery
from observatory.memory.step_retry import StepRetry, functions_of
from observatory.memory.training_remedies import TrainingRemedies
from observatory.memory.update import Update

_EVENTS = ("on_optimizer_change", "on_user_callback", "on_model_change", "on_step_start", "on_step_end")


class OomRecovery(MemoryPlugin):
    title = "Out-of-memory recovery"
    only_when_sampled = ("on_step_end",)

    def on_attach(self) -> None:
        self._state, self._update_patches = self.share(StepRecovery()), Patches()
        if self.settings.allows("replay") and self.settings.allows("offload-optimizer"):
            self.wrap(Stage.LOAD_OPTIMIZER, self._load_optimizer)

    def on_train_start(self) -> None:
        self._state.obstacle = self._obstacle()
        if self._state.obstacle:
            self.mute(*_EVENTS)
            return
        patches = self.train_patches
        self.wrap(Stage.MICRO_BATCH, self._micro_batch, patches)
        self.wrap(Stage.CLIP, self._clip, patches)
        self._replay = StepReplay(self)
        self._remedies = self.share(TrainingRemedies(self, self._replay.newest_batch), patches)
        self._retry = StepRetry(self, self._replay, self._remedies)
        patches.on_undo(self._remedies.paging.leave)
        patches.on_undo(self._update_patches.undo)
        patches.lend(self._state, retry=self._retry)

    @property
    def is_splitting(self) -> bool:
        return hasattr(self, "_remedies") and self._remedies.split.parts > 1

    def _obstacle(self) -> str | None:
        if not self.settings.allows("replay"):
            return 'mode="watch"' if self.settings.mode == "watch" else "'replay' is in `disable`"
        if owner := self.loop.step_owner:
            return f"{owner} owns the step"
        return self.loop.strategy.replay_obstacle(is_streamed=Streamer.of(self.loop.model) is not None)

    def on_optimizer_change(self) -> None:
        optimizer, paging, patches = self.loop.applying_optimizer, self._remedies.paging, self._update_patches
        if (update := self._state.update) and update.optimizer is optimizer:
            # The same one still steps, and may be paged. What is around it may change weights too.
            self.wrap(Stage.OPTIMIZER_STEP, update.run_wrapper, self.optimizer_patches)
            return
        patches.undo()
        self._remedies.follow_optimizer(optimizer)
        if hasattr(optimizer, "state"):
            if paging.is_possible:
                self.wrap(Stage.OPTIMIZER_STATE_DICT, paging.state_dict, patches)
                self.wrap(Stage.OPTIMIZER_LOAD_STATE_DICT, paging.load, patches)
            self.wrap(Stage.APPLY_UPDATE, (update := Update(optimizer, self._retry)).run, patches)
            patches.lend(self._state, update=update)

    def on_user_callback(self, stage: Stage) -> None:
        self._replay.follow_callback(stage)

    def on_model_change(self) -> None:
        self._replay.follow_model()

    def on_step_start(self) -> None:
        self._replay.start_step()

    def on_step_end(self) -> None:
        remedies, stack = self._remedies, self._remedies.stack
        was_disturbed, remedies.is_disturbed = remedies.is_disturbed, False
        if stack.engaged or self.steps.meter.memory:
            self._review_remedies(was_disturbed)
        if was_disturbed or stack.engaged:
            self.steps.sample_closely()
        remedies.is_wary = bool(stack.engaged)

    def _review_remedies(self, was_disturbed: bool) -> None:
        remedies, stack, memory = self._remedies, self._remedies.stack, self.steps.meter.memory
        if remedies.streaming.streamer and memory and memory.capacity:
            remedies.streaming.settle(memory.capacity, remedies.paging.largest_page)
            memory = self.run.read_memory()
        room = memory.capacity - memory.allocated if memory and memory.capacity is not None else self.gauges.host_room()
        # On several ranks a wrong guess can end the job, so smaller batches alone are no reason to lift a remedy.
        is_distributed = self._replay.is_distributed
        elements = 1 << 62 if is_distributed else self._replay.elements if stack.engaged else 0
        is_bound = is_distributed and remedies.streaming in stack.engaged[-1:]
        if not stack.engaged and (rescues := self.find(Rescues)) and rescues.is_planned:
            stack.forget_room()
            return
        if was_disturbed or is_bound:
            return
        idle = None if is_distributed else stack.release_idle()
        if lifted := idle or stack.after_clean_step(room, elements):
            message = "A remedy has saved nothing." if idle else "There is room again."
            self.report("remedy-lifted", message, f"Stepped down from {lifted.label}.", remedy=lifted.switch)

    def _micro_batch(self, call: Call, batch: Any) -> Any:
        if not self.steps.in_step:
            return call(batch)
        noted, remedies = self._replay.add(call, batch), self._remedies.stack.engaged
        attempt = functools.partial(self._replay.run, noted, remedies, original=batch)
        return self._retry.run("forward", attempt, self._rewind_micro_batches, self._replay_micro_batches)

    def _rewind_micro_batches(self, error: BaseException) -> str | None:
        self.loop.follow_changes()  # a micro-batch that fails has not been looked at
        return self._replay.rewind(in_forward="backward" not in functions_of(error))

    def _replay_micro_batches(self) -> Any:
        remedies = self._remedies.stack.engaged
        newest = self._replay.run_earlier(remedies)
        self.run.timeline.enter("forward")
        return self._replay.run(newest, remedies)

    def _clip(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._replay.is_running or not self.steps.in_step:  # the user's own clipping, perhaps of a part
            return call(*args, **kwargs)
        clip = functools.partial(call, *args, **kwargs)
        return self._retry.run("clipping", clip, self._rewind_clipping, functools.partial(self._clip_again, clip))

    def _rewind_clipping(self, error: BaseException) -> str | None:
        if self._replay.is_distributed:  # the gradients are reduced, and cannot be had again
            before_scaling = TOTAL_NORM_FUNCTIONS & functions_of(error)
            return None if before_scaling else "clipping had begun to scale the reduced gradients"
        if (scaler := self.loop.scaler) is not None:
            forget_unscaling(scaler)
        return self._replay.rewind()

    def _clip_again(self, clip: Call) -> Any:
        if not self._replay.is_distributed:
            self._replay.run_all(self._remedies.stack.engaged)
        elif (scaler := self.loop.scaler) is not None:  # the first attempt has unscaled the gradients
            with temporarily(scaler, unscale_=lambda optimizer: None):
                return clip()
        return clip()

    def _load_optimizer(self, call: Call) -> Any:
        optimizer, failures = self.loop.torch_optimizer, list[Failure]()

        def can_page(error: Exception) -> bool:
            if failures or self.loop.strategy.is_sharded:
                return False
            failures.append(self.failure_of(error, "optimizer"))
            return not PagedOptimizer(self.gauges, optimizer, self.loop.device).obstacle(failures[0])

        def load_to_host() -> Any:
            with Patches() as patches:
                patches.wrap(optimizer, "load_state_dict", functools.partial(load_on_host, optimizer))
                return call()

        result = until_it_fits(call, can_page, load_to_host)
        if failures:
            message, advice = self.what_happened(failures[0]), self.advice_for(failures[0])
            action = f"The checkpoint's optimizer state was loaded to the host. {UNAFFECTED}"
            self.report("oom-recovered", message, action, advice=advice, corrected=True, exact=True)
        return result
