"""Names a convolution that has silently changed its algorithm for lack of memory."""

from observatory.engine.training_plugin import TrainingPlugin
from observatory.memory.remedies import kernels


class KernelWatch(TrainingPlugin):
    title = "Watching for changed kernels"
    only_when_sampled = ("on_step_end",)

    def on_train_start(self) -> None:
        self._ooms: int | None = 0

    def on_step_end(self) -> None:
        if (memory := self.steps.meter.memory) and memory.ooms != self._ooms:
            self._ooms = memory.ooms
            self.on_train_end()

    def on_train_end(self) -> None:
        run = self.run
        if (refusals := kernels.silent_failures(run.allocator, [self.loop.model])) and self.first_time("changed"):
            run.report(kernels.kernel_changed(refusals, self.steps.number, self.settings.exact))
