"""Names a convolution that has silently changed its algorithm for lack of memory."""

from observatory.integrations.transformers.part import Part
from observatory.memory.remedies import kernels


class KernelWatch(Part):
    title = "Watching for changed kernels"
    only_when_sampled = ("step_end",)

    def begin(self) -> None:
        self._ooms: int | None = 0

    def step_end(self) -> None:
        if (memory := self.session.meter.memory) and memory.ooms != self._ooms:
            self._ooms = memory.ooms
            self.finish()

    def finish(self) -> None:
        run = self.session.run
        if (refusals := kernels.silent_refusals(run.allocator, [self.trainer.model])) and self.first_time("changed"):
            run.report(kernels.name_change(refusals, self.session.step, self.settings.exact))
