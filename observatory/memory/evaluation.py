"""Out-of-memory errors in evaluation. A batch is split within itself, so the metrics keep their batches."""

import functools
from dataclasses import replace
from typing import Any

import torch

from observatory.compat.torch import pytree
from observatory.core.patching import Call, Patches
from observatory.distributed import ranks
from observatory.engine.order import Stage
from observatory.memory.evaluated_batch import EvaluatedBatch
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies import splitting
from observatory.memory.remedies.joining import Join
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.retry import until_it_fits
from observatory.memory.split import TALKS
from observatory.memory.state import EvaluationRetry
from observatory.memory.training_remedies import TrainingRemedies
from observatory.probes.batches import rows_of, shallow_copy

_NO_JOIN = "its loss or its outputs are not made of those of its rows, or the few rows that fit do not show it"
_WRITTEN = "the step writes to its batch, and a retry gets it as it was left"


class EvaluationRecovery(MemoryPlugin):
    title = "Out-of-memory recovery in evaluation"
    in_evaluation = True

    def on_attach(self) -> None:
        self._state = self.share(EvaluationRetry())
        self._parts = 1
        self._joins: dict[tuple[str, bool], Join] = {}  # by kind of batch, and whether like rows have shown it
        self._has_tried_parts = self._written = self._outputs_on_host = self._preprocessed_on_host = False
        self._remedies: list[Remedy] = []
        if not self.settings.allows("replay"):
            self._state.obstacle = "the settings forbid a retry"
        elif self.loop.strategy.is_sharded or self.loop.strategy.replicas > 1:
            self._state.obstacle = "a retry has not been shown to be safe with sharded weights or nn.DataParallel"
        else:
            self.wrap(Stage.EVAL_BATCH, self._eval_batch)
            self.wrap(Stage.PREPROCESS_OUTPUTS, self._preprocess_outputs)
            self.wrap(Stage.STORE_OUTPUTS, self._store_outputs)

    @property
    def is_splitting(self) -> bool:
        return self._has_tried_parts

    # The outputs that the loop keeps for the metrics.

    def _store_outputs(self, call: Call, /, *args: Any, **kwargs: Any) -> None:
        failures: list[Failure] = []

        def offload(error: Exception) -> bool:
            if can_help := not self._outputs_on_host:
                failures.append(self.failure_of(error, "evaluate"))
                self._offload_outputs()
            return can_help

        until_it_fits(functools.partial(call, *args, **kwargs), offload)
        if self._outputs_on_host:
            self._offload_outputs()
        self.guarded(self._report, failures)

    def _preprocess_outputs(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Once more with what was reclaimed, and then on the host."""
        failures: list[Failure] = []

        def make_room(error: Exception) -> bool:
            failures.append(self.failure_of(error, "evaluate"))
            if len(failures) > 1 and self.settings.exact:
                self._state.obstacle = "exact=True forbids preprocessing the logits on the host"
                return False
            self._offload_outputs()
            self.gauges.reclaim()
            return len(failures) <= 2

        def attempt() -> Any:
            if len(failures) < 2:
                return call(*args, **kwargs)
            self._preprocessed_on_host = True
            return _moved(call(*_moved(args, "cpu"), **_moved(kwargs, "cpu")), self.loop.device)

        result = until_it_fits(attempt, make_room)
        self.guarded(self._report, failures)
        return result

    def _offload_outputs(self) -> None:
        self._outputs_on_host = True
        self.loop.evaluation.offload_outputs()

    # The batches.

    def _eval_batch(self, call: Call, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        batch, failures = EvaluatedBatch(self.loop, lambda given: call(given, *args, **kwargs), inputs), list[Failure]()

        def attempt() -> Any:
            if self._joins and (join := self._join_for(batch, args, kwargs)):
                return self._in_parts(batch, join)
            return batch.whole(shallow_copy(batch.inputs) if failures else inputs)

        def make_room(error: Exception) -> bool:
            failures.append(self.failure_of(error, "evaluate"))
            if has_room := self.is_on and self._prepare_retry(batch, args, kwargs, failures[-1], len(failures) == 1):
                batch.snapshot.restore()
            return has_room

        with Patches() as patches:
            self.wrap(Stage.COUNT_LABELS, batch.count_labels, patches)
            result = until_it_fits(attempt, make_room)
        self.guarded(self._report, failures)
        return result

    def _join_for(self, batch: EvaluatedBatch, args: Any, kwargs: Any) -> Join | None:
        if splitting.obstacle(batch.inputs):
            return None
        kind = _kind_of(batch, args, kwargs)
        return self._joins.get((kind, False)) or self._joins.get((kind, splitting.has_like_rows(batch.inputs)))

    def _prepare_retry(self, batch: EvaluatedBatch, args: Any, kwargs: Any, failure: Failure, first: bool) -> bool:
        if batch.began_a_collective or (not self.loop.strategy.is_alone and self.loop.user_code.in_forward()):
            self._state.obstacle = "this rank may have begun a collective for the batch"
            return False
        self._written |= batch.was_written_to
        if self._written and self.settings.exact:
            self._state.obstacle = f"exact=True forbids a retry, since {_WRITTEN}"
            return False
        self._offload_outputs()
        self.gauges.reclaim()
        remedies = self.find(TrainingRemedies)
        if first or (remedies and remedies.streaming.make_room(failure)):
            return True
        self._state.obstacle = self._split_further(batch, args, kwargs)
        # Last, as it slows training.
        if self._state.obstacle and remedies and (remedy := remedies.prevent(replace(failure, phase="optimizer"))):
            self._state.obstacle = None
            self._remedies.append(remedy)
        return not self._state.obstacle

    def _split_further(self, batch: EvaluatedBatch, args: Any, kwargs: Any) -> str | None:
        """Or says why not."""
        if not self.settings.allows("split"):
            return "the settings forbid splitting"
        if obstacle := splitting.obstacle(batch.inputs):
            return obstacle
        if self._join_for(batch, args, kwargs):
            if self._parts >= (rows_of(batch.inputs) or 1):
                return "a single row does not fit"
            self._parts *= 2
            return None
        self._has_tried_parts, padding = True, self.loop.evaluation.padding_token(kwargs)
        join, talks = ranks.alone(lambda: batch.find_join(splitting.IGNORED_LABEL if padding is None else padding))
        if talks or not join:
            return TALKS if talks else _NO_JOIN
        self._joins[_kind_of(batch, args, kwargs), splitting.has_like_rows(batch.inputs)] = join
        self._parts = max(self._parts, 2)
        return None

    def _in_parts(self, batch: EvaluatedBatch, join: Join) -> Any:
        loss, *outputs = batch.in_parts(self._parts, join)
        device = self.loop.device
        if not self.loop.strategy.is_alone or self._wanted_on_device(outputs):
            outputs = _moved(outputs, device)
        return (_moved(loss, device), *outputs)

    def _wanted_on_device(self, outputs: Any) -> bool:
        """The user's own functions expect them there, so they go back where there is room."""
        if not self.loop.evaluation.wants_outputs_on_device:
            return False
        return (
            2 * sum(leaf.nbytes for leaf in pytree.tree_leaves(outputs) if torch.is_tensor(leaf)) < self.gauges.room()
        )

    def _report(self, failures: list[Failure]) -> None:
        means = self._parts, len(self._remedies), self._written, self._preprocessed_on_host
        if not (failures and self.first_time(means)):
            return
        failure = failures[0]
        action = "The outputs are kept on the host. The metrics are unaffected."
        if self._preprocessed_on_host:
            action = "The logits are preprocessed on the host. This is inexact only in that it may round differently."
        if self._parts > 1:
            action = (
                f"Each batch is evaluated in {self._parts} parts, and the outputs are joined on the host. This is "
                "inexact only in that the loss and the outputs may round differently, and that sampling draws other "
                "tokens."
            )
        if self._written:
            action = f"{action.partition('. ')[0]}. This is inexact: {_WRITTEN}."
        if self._remedies:
            action += f" Training goes on with {' and '.join(remedy.describe() for remedy in self._remedies)}."
        self.report(
            "oom-recovered",
            self.what_happened(failure),
            action,
            advice=self.advice_for(failure, self._parts),
            corrected=True,
            phase="evaluate",
            remedies=["reclaim", *(remedy.switch for remedy in self._remedies)] + ["split"] * (self._parts > 1),
            exact=self._parts == 1 and not (self._written or self._preprocessed_on_host),
            requested_bytes=failure.requested,
        )


def _moved(tensors: Any, device: torch.device | str) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tensors)


def _kind_of(batch: EvaluatedBatch, args: Any, kwargs: Any) -> str:
    """Batches of one kind are joined alike. One run may predict without labels, and evaluate with them."""
    return repr((list(batch.inputs), args, kwargs))
