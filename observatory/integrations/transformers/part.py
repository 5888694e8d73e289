"""One concern of a session. A part hooks what it needs, and can be turned off without harm to the others."""

from typing import TYPE_CHECKING, Any, ClassVar

from observatory.core.findings import FirstTime, Severity, finding
from observatory.core.patching import Patches
from observatory.core.settings import Settings

if TYPE_CHECKING:
    from observatory.integrations.transformers.session import Session


class WeakTrainer:
    """The attribute `trainer`. Within a call that we wrap, a plain attribute stands before it, and is quicker."""

    def __get__(self, holder: Any, kind: object = None) -> Any:
        return holder.reference()


class Part:
    title: ClassVar[str]
    checks: ClassVar[str] = ""  # what the verdict calls unchecked without this part
    trainer: Any = WeakTrainer()
    # Parts attach, and hear events, in the order of their depth. So a low one's hooks lie closest to Trainer's code.
    depth: ClassVar[int] = 50
    in_evaluation: ClassVar[bool] = False  # whether it also serves a stand-alone evaluate() or predict()
    only_when_sampled: ClassVar[tuple[str, ...]] = ()  # of boundary and step_end

    def __init__(self, session: "Session", settings: Settings) -> None:
        self.session, self.settings = session, settings
        self.reference = session.reference
        if not session.late:
            self.trainer = session.trainer
        self.patches = Patches()
        self.loop_patches = Patches()  # undone when auto_find_batch_size starts the loop again
        self.optimizer_patches = Patches()  # undone with those, and when the optimizer is replaced
        self.first_time = FirstTime()

    def leave_loop(self) -> None:
        self.optimizer_patches.undo()
        self.loop_patches.undo()

    def say(
        self,
        code: str,
        message: str,
        action: str,
        *,
        step: int | None = None,
        severity: Severity | None = None,
        advice: str | None = None,
        corrected: bool = False,
        **evidence: Any,
    ) -> None:
        step = step or self.session.step
        found = finding(code, step, message, action, severity=severity, advice=advice, corrected=corrected, **evidence)
        self.session.run.report(found)

    @classmethod
    def before_run(cls, settings: Settings) -> None:
        """This part's callback, or a Trainer with it, has just been built."""

    def attach(self) -> None:
        """The call has begun. For a callback added late, the loop is already set up."""

    def prepare(self) -> None:
        """train() is about to be called, and has done nothing yet. A callback added late misses this."""

    def choose_checkpoint(self, asked: Any) -> Any:
        """Returns what train() gets as `resume_from_checkpoint`."""
        return asked

    def begin(self) -> None:
        """The optimizer, the scheduler and the data loader exist, and the first step is next."""

    def hook_optimizer(self) -> None:
        """After `begin`, and again whenever the script has put another in its place."""

    def expect_handler(self, event: str) -> None:
        """A callback has one for this event before the update. After `hook_optimizer`, or once it has been added."""

    def follow_layers(self) -> None:
        """At the first boundary, and at one where the model has been found with other modules or buffers."""

    def begin_pass(self) -> None:
        """After on_epoch_begin."""

    def boundary(self) -> None:
        """Before the batches of a step are fetched: logging, evaluation and saving are over."""

    def before_backward(self) -> None:
        """In sampled steps, after each forward pass."""

    def recount(self) -> None:
        """After an update that ends a pass, or at which Trainer's epoch is not the ledger's."""

    def step_end(self) -> None:
        """After an update, before any callback's on_step_end."""

    def end_pass(self) -> None:
        """Before on_epoch_end."""

    def finish(self) -> None:
        """Before on_train_end."""

    def fail(self, error: BaseException) -> None:
        """The call is ending with this error."""
