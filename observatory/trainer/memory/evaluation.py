"""Out-of-memory errors in evaluation. A batch is split within itself, so the metrics keep their batches."""

import copy
import functools
import weakref
from dataclasses import replace
from typing import Any

import torch
import transformers.trainer
from torch.utils import _pytree as pytree
from transformers.trainer_pt_utils import nested_concat

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.signals import reraise_if_signalled
from observatory.probes.batches import rows_of
from observatory.remedies import splitting
from observatory.remedies.random_state import capture_random
from observatory.remedies.rung import Failure, Rung
from observatory.runtime import ranks
from observatory.trainer import adapter
from observatory.trainer.memory.recovery import OomRecovery
from observatory.trainer.memory.scene import MemoryPart
from observatory.trainer.memory.split import NO_WEIGHING, find_weighing


class EvaluationRecovery(MemoryPart):
    title = "Out-of-memory recovery in evaluation"
    depth = 15
    in_evaluation = True

    def attach(self) -> None:
        self.obstacle: str | None = None
        self._parts = 1
        self._weighing: str | None = None
        self._piles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._piles_on_host = False
        self._rungs: list[Rung] = []
        if not self.settings.allows("replay"):
            self.obstacle = "the settings forbid a retry"
        elif adapter.is_sharded(self.trainer) or self.trainer.args.n_gpu > 1:
            self.obstacle = "a retry has not been shown to be safe with sharded weights or nn.DataParallel"
        else:
            self.patches.wrap(self.trainer, "prediction_step", self._prediction_step, takes=2)
            self.patches.wrap(transformers.trainer, "EvalLoopContainer", self._new_pile)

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

    def _move_piles(self) -> None:
        self._piles_on_host = True
        for pile in list(self._piles):
            pile.to_cpu_and_numpy()

    # The batches.

    def _prediction_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def predict(batch: Any) -> Any:
            return call(model, copy.copy(batch), *args, **kwargs)

        random, first = capture_random(self.trainer.args.device), None
        with Patches() as patches:
            if hasattr(self.trainer, "_get_num_items_in_batch"):
                patches.hook(self.trainer, "_get_num_items_in_batch", _OncePerBatch(inputs))
            while True:
                collectives = ranks.collectives_so_far()
                try:
                    result = self._in_parts(predict, inputs) if self._parts > 1 else predict(inputs)
                    break
                except Exception as error:
                    if not is_oom(error):
                        raise
                    failure = self.failure_of(error, "evaluate")
                    if not self.session.guarded(
                        self, self._prepare_retry, inputs, predict, failure, first is None, collectives
                    ):
                        raise
                    first = first or failure
                random.restore()
        if first:
            self._report(first)
        return result

    def _prepare_retry(self, batch: Any, predict: Call, failure: Failure, first: bool, collectives: int) -> bool:
        counted_once = (
            hasattr(self.trainer, "_get_num_items_in_batch") and self.trainer.args.average_tokens_across_devices
        )
        if ranks.collectives_so_far() > collectives + counted_once or (
            self.trainer.args.world_size > 1 and adapter.overrides(self.trainer, "compute_loss")
        ):
            self.obstacle = "this rank may have begun a collective for the batch"
            return False
        self._move_piles()
        self.reclaim()
        recovery = self.session.part(OomRecovery)
        if first or (recovery and recovery.streaming and recovery.streaming.make_room(failure)):
            return True
        self.obstacle = splitting.obstacle(batch) if self.settings.allows("split") else "the settings forbid splitting"
        if not self.obstacle and self._parts >= (rows_of(batch) or 1):
            self.obstacle = "a single row does not fit"
        if not self.obstacle and not self._weighing:
            self._weighing = self._find_weighing(batch, predict)
            self.obstacle = None if self._weighing else NO_WEIGHING
        if not self.obstacle:
            self._parts *= 2
        elif recovery and (rung := recovery.prevent(replace(failure, phase="optimizer"))):  # last, as it slows training
            self.obstacle = None
            self._rungs.append(rung)
        return not self.obstacle

    def _find_weighing(self, batch: Any, predict: Call) -> str | None:
        try:
            if predict(splitting.rows(batch, 0, 1))[0] is None:
                return "rows"  # there is no loss to weigh
        except Exception as error:  # a row may be half a pair
            reraise_if_signalled(error)
            return None
        return find_weighing(self.trainer, batch, lambda part: predict(part)[0])

    def _in_parts(self, predict: Call, batch: Any) -> Any:
        if splitting.obstacle(batch):
            return predict(batch)
        device, parts = self.trainer.args.device, splitting.cut(batch, self._parts)
        weights = splitting.weights(parts, self._weighing or "rows")
        results = [pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, predict(part)) for part in parts]
        shares = [(weight, result[0]) for weight, result in zip(weights, results, strict=True) if weight]
        loss = None if results[0][0] is None else torch.stack([w * loss for w, loss in shares]).sum().to(device)
        outputs = _join([result[1:] for result in results], splitting.weights(parts, "rows"))
        if self.trainer.args.world_size > 1 or self._wanted_on_device(outputs):
            outputs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), outputs)
        return (loss, *outputs)

    def _wanted_on_device(self, outputs: Any) -> bool:
        """The user's own functions expect them there, so they go back where there is room."""
        if self.trainer.preprocess_logits_for_metrics is None and not self.trainer.args.batch_eval_metrics:
            return False
        return 2 * sum(leaf.nbytes for leaf in pytree.tree_leaves(outputs) if torch.is_tensor(leaf)) < self.room()

    def _report(self, failure: Failure) -> None:
        if not self.first_time(f"in {self._parts} parts, on {len(self._rungs)} rungs"):
            return
        action = "The outputs are kept on the host. The metrics are unaffected."
        if self._parts > 1:
            action = (
                f"Each batch is evaluated in {self._parts} parts, and the outputs are joined on the host. This is "
                "inexact only in that the loss and the outputs may round otherwise, and that sampling draws other "
                "tokens."
            )
        if self._rungs:
            action += f" Training goes on with {' and '.join(rung.describe() for rung in self._rungs)}."
        self.say(
            "oom-recovered",
            self.what_happened(failure),
            action,
            advice=self.advice_for(failure, self._parts),
            phase="evaluate",
            remedies=["reclaim", *(rung.switch for rung in self._rungs)] + ["split"] * (self._parts > 1),
            exact=self._parts == 1,
            requested_bytes=failure.requested,
        )


class _OncePerBatch:
    """Counts the labels of the whole batch, once: the count may be a collective, and parts then simply add up."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._count: list[Any] = []

    def __call__(self, call: Call, batches: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._count = self._count or [call([self._batch], *args, **kwargs)]
        return self._count[0]


def _join(results: list[Any], weights: list[float]) -> Any:
    def join(*leaves: Any) -> Any:
        if not isinstance(leaves[0], torch.Tensor):
            return leaves[0]
        if leaves[0].dim() == 0:
            return sum(weight * leaf for weight, leaf in zip(weights, leaves, strict=True))
        if all(leaf.shape[1:] == leaves[0].shape[1:] for leaf in leaves):
            return torch.cat(leaves)
        return functools.reduce(nested_concat, leaves)  # generated text differs in length

    return pytree.tree_map(join, *results)
