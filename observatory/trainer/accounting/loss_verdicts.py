"""Decides whether a loss is a plain mean, which takes no account of its window.

Its graph is read first, and what that leaves open is tried. Each form that the loss takes, as with several tasks or
stages, gets a verdict of its own.
"""

from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from observatory.core.oom import is_oom
from observatory.core.signals import reraise_if_signalled
from observatory.core.text import describe, listed
from observatory.probes.batches import rows_of
from observatory.remedies import splitting
from observatory.runtime import ranks
from observatory.trainer.accounting.loss_signs import Sizes, Terms
from observatory.trainer.accounting.loss_trials import Trials
from observatory.trainer.accounting.traced_number import Trace

if TYPE_CHECKING:
    from observatory.trainer.accounting.loss_weight import LossWeight

_MOST_ROUNDS = 3
_MOST_FORMS = 16
_MOST_BLANKS = 32
_NOISE = 2e-3  # of a loss's value: what rounding can explain


class Asked(NamedTuple):
    """What compute_loss was given."""

    inputs: Any
    items: Any
    trace: Trace


class _Looks(Enum):
    WEIGHED = auto()
    SUM = auto()  # which is right if it is over rows, and wrong if it is over their means
    MEAN = auto()


class Verdicts:
    def __init__(self, part: "LossWeight") -> None:
        self._part = part
        self.any_is_a_mean: bool | None = None  # None until the first verdict
        self.stirred: list[str] = []  # what a pass changes, and a trial would not put back
        self._by_form: dict[object, bool] = {}
        self._rounds = self._blanks = 0

    def is_plain_mean(self, terms: Terms, asked: Asked) -> bool | None:
        if (form := terms.form) in self._by_form:
            return self._by_form[form]
        if len(self._by_form) >= _MOST_FORMS or (verdict := self._judge(terms, asked)) is None:
            return self.any_is_a_mean
        self._by_form[form], self.any_is_a_mean = verdict, self.any_is_a_mean or verdict
        return verdict

    def _judge(self, terms: Terms, asked: Asked) -> bool | None:
        """None if this batch cannot tell: the next is asked."""
        part, is_counted = self._part, any(terms.counted(asked.items))
        uses_count = is_counted or asked.trace.is_used
        looks = self._looks(terms, asked, is_counted, uses_count)
        # Only a run that is about to be corrected may be disturbed.
        if self.stirred and looks is not _Looks.WEIGHED and (uses_count or not part.corrects):
            part.say_untested(f"a trial would change {listed(self.stirred)}")
            looks = _Looks.WEIGHED
        if part.trainer.args.world_size == 1:
            return self._try_alone(terms, asked, looks)
        if self.any_is_a_mean is None:
            return self._try_together(terms, asked, looks)
        if self.any_is_a_mean and not is_counted:
            return looks is _Looks.MEAN
        if looks is _Looks.MEAN:
            part.say_untested("it took this form in mid-run, when the ranks cannot test it together")
        return False

    def _looks(self, terms: Terms, asked: Asked, is_counted: bool, uses_count: bool) -> _Looks:
        trainer = self._part.trainer
        function, args = trainer.compute_loss_func, trainer.args
        if getattr(trainer, "loss_is_scaled_for_ga", None) or (function is not None and not callable(function)):
            return _Looks.WEIGHED
        sizes = Sizes(args.gradient_accumulation_steps, rows_of(asked.inputs) or 1, args.world_size)
        adds_up = not is_counted and sizes.accumulation > 1 and terms.add_up_over_window(sizes)
        # The count may go into a loss that is then dropped, or that has a mean added to it.
        is_trusted = uses_count or self.any_is_a_mean is False
        if not adds_up and (not is_trusted or terms.has_suspect(asked.items, sizes)):
            return _Looks.MEAN
        return _Looks.SUM if not uses_count and terms.may_sum_means(sizes) else _Looks.WEIGHED

    def _try_alone(self, terms: Terms, asked: Asked, looks: _Looks) -> bool | None:
        if looks is _Looks.WEIGHED:
            return False
        grows = self._grows_with_rows(terms, asked, looks)
        return not (looks is _Looks.SUM if grows is None else grows) and self._ignores_window(terms, asked)

    def _try_together(self, terms: Terms, asked: Asked, looks: _Looks) -> bool | None:
        """A forward pass may gather shards, or have a collective of its own, so all ranks test it or none does."""
        self._rounds += 1
        key = f"loss-weight/{self._part.session.run.info.id}/{self._rounds}"
        try:
            if ranks.first_verdict(key, False if looks is _Looks.WEIGHED else None) is False:
                return False
            grows = ranks.first_verdict(f"{key}/grows", self._grows_with_rows(terms, asked, looks))
            if ranks.first_verdict(f"{key}/sum", looks is _Looks.SUM if grows is None else grows):
                return False
            return ranks.first_verdict(f"{key}/tested", self._ignores_window(terms, asked))
        except ranks.NoAnswerError:
            if self._rounds < _MOST_ROUNDS:
                return None
            if looks is _Looks.MEAN:
                self._part.say_untested("another rank did not answer")
            return False

    def _trials(self, asked: Asked) -> Trials:
        session = self._part.session
        return Trials(session.trainer, session.buffers, asked.items, session.ledger.window, asked.trace.met_compiler)

    def _grows_with_rows(self, terms: Terms, asked: Asked, looks: _Looks) -> bool | None:
        """A sum over its rows is right as it is. None leaves that question to the graph."""
        is_open = looks is _Looks.SUM or terms.may_be_a_sum(rows_of(asked.inputs) or 1, self._part.devices)
        return self._trials(asked).grows_with_rows(asked.inputs) if is_open else None

    def _ignores_window(self, terms: Terms, asked: Asked) -> bool | None:
        """A tensor can be read without its knowing, so the suspicion is tested with two more forward passes."""
        inputs, trials = asked.inputs, self._trials(asked)
        smallest = inputs if splitting.obstacle(inputs) else splitting.rows(inputs, 0, 2)
        for batch in (inputs, smallest):
            try:
                return self._read(trials.fixed_share(batch), terms)
            except Exception as error:
                reraise_if_signalled(error)
                if not is_oom(error):  # as where compute_loss takes a gradient
                    self._part.say_untested(f"a trial without gradients failed: {describe(error)}")
                    return False
        self._part.say_untested("there was no memory to make sure")
        return None

    def _read(self, share: float | None, terms: Terms) -> bool | None:
        if share is None:
            self._blanks += 1
            if self._blanks == _MOST_BLANKS:
                self._part.say_untested(f"it was 0 or not finite in {_MOST_BLANKS} batches, which shows nothing")
            return None
        if abs(share - 1) <= _NOISE:
            return True
        if abs(share) > _NOISE and len(terms) > 1:
            self._part.say_inflated_in_part(share)
        return False
