"""`StepTimer` for a loop whose micro-batch is no single call: it lasts from a fetch to the end of `backward`."""

from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.probes import batches
from observatory.probes.scalars import Scalars
from observatory.probes.timeline import Mark
from observatory.telemetry.step_timer import COUNTING, StepTimer


class ScriptTimer(StepTimer):
    loop: Any  # a TorchLoop

    def on_train_start(self) -> None:
        super().on_train_start()
        self._unused: dict[int, Scalars] = {}  # by iterator: the counts of a batch that may yet be passed over
        self._further: dict[str, Any] = {}
        self._has_further = False
        self._forward_ended: Mark | None = None
        if self.loop.calls_its_models:
            self.wrap(Stage.FETCH, self._fetch, self.train_patches)
        self.wrap(Stage.FORWARD, self._forward, self.train_patches)

    def on_epoch_start(self) -> None:
        self._unused.clear()

    def on_evaluation_batch(self, batch: object) -> None:
        if evaluation := self._meter.aside:
            self.run.probe(COUNTING, self._counter.count, batch, evaluation)

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if self._meter.aside:
                self._meter.aside.set_metric(str(name), value)

    def _count(self, source: object, batch: object) -> None:
        counts = self._unused[id(source)] = Scalars(self._timeline.device)
        self.run.probe(COUNTING, self._counter.count, batch, counts)

    def _fetch(self, call: Call, iterator: Any, count: int) -> Any:
        result = call(iterator, count)
        self._unused.pop(id(iterator), None)
        for batch in result[0]:
            self._count(iterator, batch)
        return result

    def _forward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        timeline = self._timeline
        is_counted = self._unused or (self.loop.calls_its_models and self.loop.epochs.current)
        if not (is_counted or self.loop.progress.stepped):
            self._count(None, args[0] if args else kwargs)
        if timeline.phase == "forward":
            try:
                output = call(*args, **kwargs)
            except BaseException:
                timeline.note_failure()
                raise
        else:  # with no batch from a loader, it is not known that a backward pass will follow
            self._join_the_forward_pass()
            output = timeline.during("forward", call, *args, **kwargs)
            self._forward_ended = timeline.marks[-1]
        if self.steps.is_sampled or self._has_further:
            self._further |= batches.other_losses(output, self.loop.strategy.replicas)
        return output

    def _join_the_forward_pass(self) -> None:
        """What the script has done since it called a model, such as computing the loss."""
        marks = self._timeline.marks
        if marks[-1] is self._forward_ended:
            marks[-1] = marks[-1]._replace(phase="forward")

    def _backward(self, call: Call, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        timeline, work = self._timeline, self._meter.work
        self._join_the_forward_pass()
        timeline.enter("backward")
        try:
            result = call(loss, *args, **kwargs)
        except BaseException:
            timeline.note_failure()
            raise
        finally:
            timeline.enter("other")
        if earlier := len(self.loop.progress.stepped):  # as a GAN's generator has, after its discriminator's update
            work.add_value(f"loss_{earlier + 1}", self.loop.unscaled(loss))
        else:
            work.add("loss", self.loop.unscaled(loss))
            work.loss_terms += self.loop.loss_is_mean and bool(self._unused or not work.loss_terms)
        while self._unused:
            work.extend(self._unused.popitem()[1])
        while self._further:
            self._has_further = True
            work.add_value(*self._further.popitem())
        self._nudge()
        return result
