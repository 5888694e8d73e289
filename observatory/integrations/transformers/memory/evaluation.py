"""Out-of-memory errors in evaluation. A batch is split within itself, so the metrics keep their batches."""

import functools
import weakref
from dataclasses import replace
from typing import Any

import torch
import transformers.trainer
from torch.utils import _pytree as pytree

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.distributed import ranks
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.memory.evaluated_batch import EvaluatedBatch
from observatory.integrations.transformers.memory.recovery import OomRecovery
from observatory.integrations.transformers.memory.scene import MemoryPart
from observatory.integrations.transformers.memory.split import TALKS
from observatory.memory.failure import Failure
from observatory.memory.remedies import splitting
from observatory.memory.remedies.joining import Join
from observatory.memory.remedies.remedy import Remedy
from observatory.probes.batches import rows_of, shallow_copy

_NO_JOIN = "its loss or its outputs are not made of those of its rows, or the few rows that fit do not show it"
_WRITTEN = "the step writes to its batch, and a retry gets it as it was left"


class EvaluationRecovery(MemoryPart):
    title = "Out-of-memory recovery in evaluation"
    depth = 15
    in_evaluation = True

    def attach(self) -> None:
        self.obstacle: str | None = None
        self._parts = 1
        self._joins: dict[tuple[str, bool], Join] = {}  # by kind of batch, and whether like rows have shown it
        self._written = False
        self._piles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._piles_on_host = self._preprocessed_on_host = False
        self._remedies: list[Remedy] = []
        if not self.settings.allows("replay"):
            self.obstacle = "the settings forbid a retry"
        elif adapter.is_sharded(self.trainer) or self.trainer.args.n_gpu > 1:
            self.obstacle = "a retry has not been shown to be safe with sharded weights or nn.DataParallel"
        else:
            self.patches.wrap(self.trainer, "prediction_step", self._prediction_step, takes=2)
            self.patches.wrap(transformers.trainer, "EvalLoopContainer", self._new_pile)
            if self.trainer.preprocess_logits_for_metrics is not None:
                self.patches.hook(self.trainer, "preprocess_logits_for_metrics", self._preprocess)

    # The outputs that the loop keeps for compute_metrics.

    def _new_pile(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        pile = call(*args, **kwargs)
        if self.session.is_on_this_thread():
            self.session.guarded(self, self._follow, pile)
        return pile

    def _follow(self, pile: Any) -> None:
        Patches().wrap(pile, "add", functools.partial(self._add, weakref.ref(pile)))  # it ends with the pile
        self._piles.add(pile)

    def _add(self, reference: weakref.ref[Any], call: Call, /, *args: Any, **kwargs: Any) -> None:
        pile = reference()
        try:
            call(*args, **kwargs)
        except Exception as error:
            if not is_oom(error) or self._piles_on_host:
                raise
            failure = self.failure_of(error, "evaluate")
            self._move_piles()
            call(*args, **kwargs)
            self._report(failure)
        if self._piles_on_host and pile:
            pile.to_cpu_and_numpy()

    def _preprocess(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Once more with what was reclaimed, and then on the host."""
        failure = None
        for is_retry in (False, True):
            try:
                result = call(*args, **kwargs)
                break
            except Exception as error:
                if not is_oom(error):
                    raise
                failure = self.failure_of(error, "evaluate")
                if is_retry and self.settings.exact:
                    self.obstacle = "exact=True forbids preprocessing the logits on the host"
                    raise
            self._move_piles()
            self.reclaim()
        else:
            args, kwargs = _moved((args, kwargs), "cpu")
            result = _moved(call(*args, **kwargs), self.trainer.args.device)
            self._preprocessed_on_host = True
        if failure:
            self._report(failure)
        return result

    def _move_piles(self) -> None:
        self._piles_on_host = True
        for pile in list(self._piles):
            pile.to_cpu_and_numpy()

    # The batches.

    def _prediction_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        first = None
        with Patches() as patches:
            batch = EvaluatedBatch(self.trainer, lambda given: call(model, given, *args, **kwargs), inputs, patches)
            while True:
                try:
                    if self._joins and (join := self._join_for(batch, args, kwargs)):
                        result = self._in_parts(batch, join)
                    else:
                        result = batch.whole(shallow_copy(batch.inputs) if first else inputs)
                    break
                except Exception as error:
                    if not is_oom(error):
                        raise
                    failure = self.failure_of(error, "evaluate")
                    if not self.session.guarded(self, self._prepare_retry, batch, args, kwargs, failure, first is None):
                        raise
                    first = first or failure
                batch.rewind()
        if first:
            self._report(first)
        return result

    def _join_for(self, batch: EvaluatedBatch, args: Any, kwargs: Any) -> Join | None:
        if splitting.obstacle(batch.inputs):
            return None
        kind = _kind_of(batch, args, kwargs)
        return self._joins.get((kind, False)) or self._joins.get((kind, splitting.has_like_rows(batch.inputs)))

    def _prepare_retry(self, batch: EvaluatedBatch, args: Any, kwargs: Any, failure: Failure, first: bool) -> bool:
        if batch.began_a_collective or (
            self.trainer.args.world_size > 1 and adapter.overrides(self.trainer, "compute_loss")
        ):
            self.obstacle = "this rank may have begun a collective for the batch"
            return False
        self._written |= batch.was_written_to
        if self._written and self.settings.exact:
            self.obstacle = f"exact=True forbids a retry, since {_WRITTEN}"
            return False
        self._move_piles()
        self.reclaim()
        recovery = self.session.part(OomRecovery)
        if first or (recovery and recovery.streaming and recovery.streaming.make_room(failure)):
            return True
        self.obstacle = self._split_further(batch, args, kwargs)
        # Last, as it slows training.
        if self.obstacle and recovery and (remedy := recovery.prevent(replace(failure, phase="optimizer"))):
            self.obstacle = None
            self._remedies.append(remedy)
        return not self.obstacle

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
        join, talks = ranks.alone(lambda: batch.find_join(self._padding(kwargs)))
        if talks or not join:
            return TALKS if talks else _NO_JOIN
        self._joins[_kind_of(batch, args, kwargs), splitting.has_like_rows(batch.inputs)] = join
        self._parts = max(self._parts, 2)
        return None

    def _padding(self, kwargs: Any) -> int:
        """What generate() puts after a text that ends before the longest of its batch."""
        given = kwargs or getattr(self.trainer, "_gen_kwargs", {})
        config = given.get("generation_config") or getattr(self.trainer.model, "generation_config", None)
        tokens = (given.get(name, getattr(config, name, None)) for name in ("pad_token_id", "eos_token_id"))
        token = next((token for token in tokens if token is not None), splitting.IGNORED_LABEL)
        return int(token[0] if isinstance(token, list | tuple) else token)

    def _in_parts(self, batch: EvaluatedBatch, join: Join) -> Any:
        loss, *outputs = batch.in_parts(self._parts, join)
        device = self.trainer.args.device
        if self.trainer.args.world_size > 1 or self._wanted_on_device(outputs):
            outputs = _moved(outputs, device)
        return (_moved(loss, device), *outputs)

    def _wanted_on_device(self, outputs: Any) -> bool:
        """The user's own functions expect them there, so they go back where there is room."""
        if self.trainer.preprocess_logits_for_metrics is None and not self.trainer.args.batch_eval_metrics:
            return False
        return 2 * sum(leaf.nbytes for leaf in pytree.tree_leaves(outputs) if torch.is_tensor(leaf)) < self.room()

    def _report(self, failure: Failure) -> None:
        if not self.first_time(repr((self._parts, len(self._remedies), self._written, self._preprocessed_on_host))):
            return
        action = "The outputs are kept on the host. The metrics are unaffected."
        if self._preprocessed_on_host:
            action = "The logits are preprocessed on the host. This is inexact only in that it may round otherwise."
        if self._parts > 1:
            action = (
                f"Each batch is evaluated in {self._parts} parts, and the outputs are joined on the host. This is "
                "inexact only in that the loss and the outputs may round otherwise, and that sampling draws other "
                "tokens."
            )
        if self._written:
            action = f"{action.partition('. ')[0]}. This is inexact: {_WRITTEN}."
        if self._remedies:
            action += f" Training goes on with {' and '.join(remedy.describe() for remedy in self._remedies)}."
        self.say(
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
