"""Carries a step past an out-of-memory error: rewinds its window, climbs the ladder, and runs it again."""

import functools
from time import perf_counter
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.distributed import ddp
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.memory.retries import Retries, functions_of
from observatory.integrations.transformers.memory.scene import MemoryPart
from observatory.integrations.transformers.memory.slowdown import Slowdown
from observatory.integrations.transformers.memory.split import Split
from observatory.integrations.transformers.memory.updates import Update
from observatory.integrations.transformers.memory.window import Window
from observatory.integrations.transformers.placement import plan
from observatory.integrations.transformers.step_hooks import StepHooks
from observatory.memory.failure import Failure
from observatory.memory.remedies.checkpointing import Checkpointing
from observatory.memory.remedies.host_activations import HostActivations
from observatory.memory.remedies.paged_optimizer import PagedOptimizer, is_paged_out, load_on_host
from observatory.memory.remedies.remedy import UNAFFECTED, Remedy
from observatory.memory.remedies.stack import RemedyStack
from observatory.memory.remedies.streamed_weights import StreamedWeights
from observatory.memory.remedies.streaming import Streamer
from observatory.probes.models import is_compiled


class OomRecovery(MemoryPart):
    title = "Out-of-memory recovery"
    depth = 15
    only_when_sampled = ("boundary", "step_end")

    def attach(self) -> None:
        self.obstacle: str | None = "training had not begun"
        self.update: Update | None = None
        self._stepping: object = None  # whose step `update` is around
        self._update_patches = Patches()
        self.window: Window | None = None
        self.streaming: StreamedWeights | None = None
        self.ladder = RemedyStack([])
        self.retries, self._timeline = Retries(self), self.session.run.timeline
        if self.settings.allows("replay") and self.settings.allows("offload-optimizer"):
            self.patches.wrap(self.trainer, "_load_optimizer_and_scheduler", self._load_optimizer)

    def begin(self) -> None:
        trainer = self.trainer
        self.obstacle = self._obstacle()
        if self.obstacle:
            return
        StepHooks.on(self, "training_step", "clip_grad_norm_")
        optimizer = adapter.torch_optimizer(trainer)
        self.window = window = Window(self, self.loop_patches)
        self._paging = PagedOptimizer(self.gauges, optimizer, trainer.args.device)
        self.streaming = StreamedWeights(self.gauges, trainer.model, trainer.args.device, self._bars_streaming)
        self.split = Split(self.gauges, lambda: self.trainer, window.newest)
        self.slowdown = Slowdown(self)
        self.ladder = self._build_ladder()
        self._disturbed = False
        self.is_wary = True  # in the first step, in a disturbed one, and while a remedy is on
        streams = self.streaming.streamer is not None
        # They are lifted only once there is room for all of it.
        whole = Failure("optimizer", False, 4 * self.streaming.resting_bytes() if streams else None, None)
        if is_paged_out(optimizer) or (streams and self._paging.is_possible):
            self._climbed(self._paging, whole)
        if streams:
            self._climbed(self.streaming, whole)
        self.loop_patches.on_undo(self._paging.leave)
        self.loop_patches.on_undo(self._update_patches.undo)
        self.loop_patches.lend(self.session, window=window)

    def hook_optimizer(self) -> None:
        if self.obstacle:
            return
        trainer = self.trainer
        if self.update and adapter.leads_to(trainer.optimizer, self._stepping):
            # The same one still steps, and may be paged. What is around it may change weights too.
            self.optimizer_patches.wrap(trainer.optimizer, "step", self.update.run_wrapper)
            return
        self._update_patches.undo()
        self._paging.follow(optimizer := adapter.torch_optimizer(trainer))
        if self._paging.engaged and not self._paging.is_possible:
            self.ladder.release(self._paging)
        elif is_paged_out(optimizer) and not self._paging.engaged:  # one that was paged when the script put it aside
            self._climbed(self._paging, Failure("optimizer", False, None, None))
        if hasattr(optimizer, "state"):
            self._hook_update(optimizer)

    def _hook_update(self, optimizer: Any) -> None:
        patches, update = self._update_patches, Update(self, optimizer, self._paging, self._may_page)
        if self._paging.is_possible:
            patches.wrap(optimizer, "state_dict", self._paging.lend)
            patches.wrap(optimizer, "load_state_dict", self._paging.load, takes=1)
        stepping, name = optimizer, "step"
        if self.trainer.accelerator.scaler is not None and isinstance(self.trainer.optimizer, AcceleratedOptimizer):
            # accelerate puts this in place of the optimizer's own step for the scaler to call
            stepping, name = self.trainer.optimizer, "_optimizer_patched_step_method"
        patches.wrap(stepping, name, update.run)
        patches.lend(self, update=update, _stepping=stepping)

    def expect_handler(self, event: str) -> None:
        if self.window:
            self.window.expect_handler(event, self.loop_patches)

    def follow_layers(self) -> None:
        if self.window:
            self.window.follow_layers()

    def _obstacle(self) -> str | None:
        trainer = self.trainer
        if not self.settings.allows("replay"):
            return 'mode="watch"' if self.settings.mode == "watch" else "'replay' is in `disable`"
        if owner := adapter.step_owner(trainer):
            return f"{owner} owns the step"
        if adapter.is_sharded(trainer):
            return "with sharded weights, as under FSDP, one rank cannot redo a step alone"
        if trainer.args.n_gpu > 1:
            return "a replay has not been shown to be safe under nn.DataParallel"
        if trainer.args.world_size > 1 and not (ddp.find_wrapper(trainer.model_wrapped) or Streamer.of(trainer.model)):
            return "the ranks are joined by something other than DDP"
        return None

    def _may_page(self) -> bool:
        return self._paging in self.ladder.remedies and self._paging.is_possible

    def _bars_streaming(self) -> str | None:
        if self.trainer.args.world_size > 1:
            return "under DDP it can only be chosen before the run begins"
        if not self._paging.engaged:
            return "the optimizer's state is not on the host, so that its step would not be paged"
        return plan.obstacle(self.trainer, self.trainer.model)

    def _build_ladder(self) -> RemedyStack:
        model = self.trainer.model
        assert self.streaming
        remedies: list[Remedy] = [
            Checkpointing(self.gauges, model, self.session.buffers),
            HostActivations(self.gauges, model),
            self._paging,
            self.streaming,
            self.split,
        ]
        barred = {
            remedy.switch: "the settings forbid it" for remedy in remedies if not self.settings.allows(remedy.switch)
        }
        if is_compiled(self.trainer.model_wrapped):
            barred |= {r.switch: "it is not used under torch.compile" for r in remedies if r is not self._paging}
        ladder = RemedyStack([remedy for remedy in remedies if remedy.switch not in barred])
        ladder.obstacles |= barred
        return ladder

    # Between steps.

    def boundary(self) -> None:
        if self.window:
            self.slowdown.costs.begin_step(self.ladder.engaged)

    def step_end(self) -> None:
        if not self.window:
            return
        disturbed, self._disturbed = self._disturbed, False
        if not disturbed and (began := self._timeline.first_entered("forward")):
            self.slowdown.costs.clean_step(perf_counter() - began)
        if self.ladder.engaged or self.session.meter.memory or self.settings.max_slowdown:
            self._review_rungs(disturbed, self.window.elements if self.ladder.engaged else 0)
        if disturbed or self.ladder.engaged or (self.settings.max_slowdown and self.window.is_distributed):
            self.session.sample_closely()
        self.is_wary = bool(self.ladder.engaged)

    def _review_rungs(self, disturbed: bool, elements: int) -> None:
        assert self.window
        memory = self.session.meter.memory
        if self.streaming and self.streaming.streamer and memory and memory.capacity:
            self.streaming.settle(memory.capacity, self._paging.largest_page)
            memory = self.session.run.read_memory()
        self.slowdown.after_step()
        room = memory.capacity - memory.allocated if memory and memory.capacity is not None else self.host_room()
        # Under DDP a wrong guess can end the job, so smaller batches alone are no reason to step down.
        elements = 1 << 62 if self.window.is_distributed else elements
        is_bound = self.window.is_distributed and self.streaming in self.ladder.engaged[-1:]
        if not (disturbed or is_bound) and (lifted := self.ladder.after_clean_step(room, elements)):
            self.slowdown.costs.changed()
            self.say(
                "remedy-lifted", "There is room again.", f"Stepped down from {lifted.label}.", remedy=lifted.switch
            )

    def finish(self) -> None:
        if self.obstacle is None:
            self.slowdown.after_step(at_end=True)

    def prevent(self, failure: Failure) -> Remedy | None:
        """Climbs a remedy that needs no batch to decide on, outside a micro-batch."""
        if self.streaming and self.streaming.make_room(failure):
            return self.streaming
        remedy = next(
            (r for r in self.ladder.remedies if r.exact and failure.phase in r.helps_in and not r.obstacle(failure)),
            None,
        )
        if remedy:
            self._climbed(remedy, failure)
        return remedy

    def climb(self, failure: Failure) -> Remedy | None:
        """Where weights and gradients alone are too much, the remedies for activations would only cost time."""
        capacity = None if failure.on_host or not failure.memory else failure.memory.capacity
        if capacity and plan.weights_and_gradients(self.trainer, self.trainer.model) > capacity:
            for remedy in (self._paging, self.streaming):
                if remedy and remedy in self.ladder.remedies and not remedy.obstacle(failure):
                    self.ladder.take(remedy, self.room(), failure)
                    return remedy
        return self.ladder.climb(failure, self.room())

    def _climbed(self, remedy: Remedy, failure: Failure) -> None:
        self.ladder.take(remedy, self.room(), failure)
        self.disturb()
        self.slowdown.costs.changed()

    def disturb(self) -> None:
        self._disturbed = self.is_wary = True
        self.session.sample_closely()

    # Within a step.

    def replay(self, raised: list[Exception], bookmark: int) -> Any:
        self.session.changes.follow()  # a training_step that fails has not been looked at
        return self.retries.until_it_fits(raised, self._replay, "forward", self._rewind_passes, bookmark)

    def _rewind_passes(self, error: BaseException) -> str | None:
        assert self.window
        return self.window.rewind(in_forward="backward" not in functions_of(error))

    def _replay(self) -> Any:
        assert self.window
        newest = self.window.run_earlier(self.ladder.engaged)
        self._timeline.enter("forward")
        return self.window.run(newest, self.ladder.engaged)

    def clip_again(self, raised: list[Exception], clip: Call) -> Any:
        again = functools.partial(self._clip_again, clip)
        return self.retries.until_it_fits(raised, again, "clipping", self._rewind_clipping)

    def _rewind_clipping(self, error: BaseException) -> str | None:
        assert self.window
        if self.window.is_distributed:  # the gradients are reduced, and cannot be had again
            before_scaling = {"_get_total_norm", "get_total_norm"} & functions_of(error)
            return None if before_scaling else "clipping had begun to scale the reduced gradients"
        if (scaler := self.trainer.accelerator.scaler) is not None:
            scaler._per_optimizer_states.clear()
        return self.window.rewind()

    def _clip_again(self, clip: Call) -> Any:
        assert self.window
        with Patches() as patches:
            if self.window.is_distributed:
                patches.wrap(self.trainer.accelerator, "unscale_gradients", lambda *_: None)
            else:
                self.window.run_all(self.ladder.engaged)
            return clip()

    def _load_optimizer(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = adapter.torch_optimizer(self.trainer)
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if not is_oom(error) or adapter.is_sharded(self.trainer):
                raise
            failure = self.failure_of(error, "optimizer")
            if PagedOptimizer(self.gauges, optimizer, self.trainer.args.device).obstacle(failure):
                raise
        with Patches() as patches:
            patches.wrap(optimizer, "load_state_dict", functools.partial(load_on_host, optimizer))
            call(*args, **kwargs)
        action = f"The checkpoint's optimizer state was loaded to the host. {UNAFFECTED}"
        self.say(
            "oom-recovered",
            self.what_happened(failure),
            action,
            advice=self.advice_for(failure),
            corrected=True,
            exact=True,
        )
        return None
