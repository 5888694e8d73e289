"""Names weights that differ between replicas. Checksums go through the store, so a step gains no collective."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from observatory.compat.torch import comm_hooks
from observatory.core.patching import Call
from observatory.core.text import counted, listed, name_of
from observatory.engine.order import Stage
from observatory.guards.checks import board
from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck
from observatory.guards.checks.readback import Readback, checksum, has_checksum

_FIRST_LOOKS = (0, 2, 4, 8, 16)  # updates
# Local SGD lets replicas part and averages them again. So a few tensors are followed in the steps before each look.
_TRAIL, _TRAIL_TENSORS, _TRAIL_ELEMENTS = 40, 4, 64
_READ_AFTER = (2, 16, 128)  # steps, by which the other ranks have posted
_END_WAIT = 2.0


class _Look(NamedTuple):
    updates: int
    names: list[str]
    values: Readback  # a checksum for each name, and then one for each step of the trail


class RankDrift(RunCheck):
    """Each rank posts its checksums, and the lowest of a group of replicas compares them."""

    title = "Comparing the replicas"

    def on_train_start(self) -> None:
        loop, self._is_on = self.loop, False
        if loop.strategy.is_alone or loop.strategy.is_sharded or not (dist.is_available() and dist.is_initialized()):
            return
        wrappers = [each for each in loop.wrapped_model.modules() if isinstance(each, DistributedDataParallel)]
        self._wrappers = [each for each in wrappers if each.process_group is wrappers[0].process_group]
        self._group = sorted(dist.get_process_group_ranks(wrappers[0].process_group if wrappers else dist.group.WORLD))
        self._key = f"drift/{self.run.info.id}/{self.steps.earlier_updates}"
        self._unposted, self._unread = deque[_Look](), dict[int, tuple[list[str], list[float]]]()
        self._trail, self._followed = deque[torch.Tensor](maxlen=_TRAIL), list[torch.Tensor]()
        self._seen, self._next_look = -1, 0
        self._suspicion: dict[str, Any] | None = None
        self._is_on, self._is_unsynced, self._splits_rows = True, False, False
        board.post(f"{self._key}/{dist.get_rank()}", True)
        self.wrap(Stage.LOAD_BEST_MODEL, self._load_best_model, self.train_patches)

    def on_optimizer_change(self) -> None:
        if self._is_on:
            self.wrap(Stage.OPTIMIZER_STEP, self._optimizer_step, self.optimizer_patches)

    def _optimizer_step(self, call: Call) -> Any:
        """Here the weights are those that trained. Between steps one rank may swap in an average, to validate."""
        if (updates := self.steps.tracker.updates) != self._seen:
            self._seen = updates
            if updates >= self._next_look - _TRAIL:
                self._follow(updates)
            if self._unposted or self._unread:
                self._exchange(updates)
        return call()

    def _load_best_model(self, call: Call) -> Any:
        self.guarded(self.on_train_end)
        return call()

    def on_train_end(self) -> None:
        if not (self._is_on and dist.is_initialized()):
            self._conclude()
            return
        if not self.run.lasts_until_exit:  # by the end of a script, one rank may have loaded or merged weights
            self._next_look = self.steps.tracker.updates
            self._follow(self._next_look)
        self._exchange(None)
        self._conclude()

    def _weights(self) -> dict[str, torch.Tensor]:
        owned = {
            weight
            for wrapper in self._wrappers
            for name, weight in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore  # such as experts, of which each rank has its own
        }
        trained = (each for each in self.loop.model.named_parameters() if each[1].requires_grad)
        return {name: w for name, w in trained if has_checksum(w) and (w in owned or not self._wrappers)}

    def _follow(self, updates: int) -> None:
        if not self._followed:
            dense = [weight for weight in self._weights().values() if weight.is_contiguous()]
            self._followed = dense[:: max(len(dense) // _TRAIL_TENSORS, 1)][:_TRAIL_TENSORS]
            if not self._followed:
                self._stop()
                return
        device = self._followed[0].device
        heads = torch.cat([weight.detach().view(-1)[:_TRAIL_ELEMENTS].to(device) for weight in self._followed])
        # No plain sum, in which Adam's first changes, of one size and opposite signs, would cancel.
        self._trail.append(heads.view(torch.uint8).long().cumsum(0).square().sum())
        self._is_unsynced |= not all(each.require_backward_grad_sync for each in self._wrappers)
        if updates >= self._next_look:
            weights = self._weights()
            self._splits_rows |= _splits_rows(self.loop.train_loader)
            values = torch.stack([*(checksum(weight).to(device) for weight in weights.values()), *self._trail])
            self._unposted.append(_Look(updates, list(weights), Readback(values, self.run.timeline.device)))
            self._next_look, self._followed = _look_after(updates), []
            if self._next_look - updates > _TRAIL:
                self._trail.clear()

    def _exchange(self, now: int | None) -> None:
        """At the end, `now` is None."""
        rank = dist.get_rank()
        while self._unposted and (now is None or self._unposted[0].values.arrived()):
            look = self._unposted.popleft()
            if rank == self._group[0]:
                self._unread[look.updates] = look.names, look.values.read()
            else:
                board.post(f"{self._key}/{rank}/{look.updates}", [len(look.names), look.values.read()])
        deadline = time.monotonic() + _END_WAIT * (now is None)
        for updates in [each for each in self._unread if now is None or now - each in _READ_AFTER]:
            notes = {other: self._note_of(other, updates, deadline) for other in self._group[1:]}
            if self._is_on:
                self._compare(updates, {other: note for other, note in notes.items() if note})
            if all(notes.values()):
                self._unread.pop(updates, None)
        self._unread = {each: own for each, own in self._unread.items() if (now or 0) - each < _READ_AFTER[-1]}

    def _note_of(self, rank: int, updates: int, deadline: float) -> Any:
        """A rank that runs without us is not waited for."""
        key = f"{self._key}/{rank}"
        return board.read(f"{key}/{updates}") or (board.read(key) and board.read(f"{key}/{updates}", deadline))

    def _compare(self, updates: int, notes: dict[int, Any]) -> None:
        names, own = self._unread[updates]
        alike = {
            rank: values for rank, (count, values) in notes.items() if (count, len(values)) == (len(names), len(own))
        }
        differs = [any(values[place] != value for values in alike.values()) for place, value in enumerate(own)]
        drifted, trail = [name for name, is_so in zip(names, differs, strict=False) if is_so], differs[len(names) :]
        met_again = True in trail and False in trail[trail.index(True) :]
        if met_again or (drifted and not (updates or self._wrappers)):  # the latter were never replicas
            self._stop()
        elif not drifted:
            self._suspicion = None
        else:
            apart = [rank for rank, values in alike.items() if values[: len(names)] != own[: len(names)]]
            self._suspicion = {"updates": updates, "drifted": drifted, "of": len(names), "apart": apart}
            if 2 * len(drifted) < len(names) or (len(trail) == _TRAIL and (all(trail[1:]) or not any(trail))):
                self._conclude()

    def _conclude(self) -> None:
        if self._is_on and self._suspicion and not self._averages_later():
            self._speak(**self._suspicion)
        self._stop()

    def _stop(self) -> None:
        self._is_on = False
        self.optimizer_patches.undo()

    def _averages_later(self) -> bool:
        hooks = (hook for wrapper in self._wrappers for hook in comm_hooks(wrapper))
        return any("localsgd" in name_of(each).lower() for each in (*hooks, self.loop.torch_optimizer))

    def _speak(self, updates: int, drifted: list[str], of: int, apart: list[int]) -> None:
        if self._is_unsynced:
            cause, is_sure = " The optimizer steps within no_sync(), as it does in local SGD.", False
        elif self._wrappers:
            cause, is_sure = "", True
        else:  # a script may split its model by hand, or train one on each rank
            cause = " The model is not wrapped in DistributedDataParallel."
            is_sure = self._splits_rows and len(drifted) == of
        self.report(
            "ranks-drifted",
            f"After {counted(updates, 'update')}, {len(drifted)} of {counted(of, 'trained tensor')} differ between "
            f"rank {self._group[0]} and rank {listed(list(map(str, apart)))}: {listed(drifted)}.{cause}",
            f"{NOTHING_CHANGED} A checkpoint holds the weights of one rank alone.",
            severity=None if is_sure else "info",
            parameters=drifted[:100],
            differing_ranks=apart[:100],
        )


def _splits_rows(loader: Any) -> bool:
    """With torch's sampler, or with accelerate's."""
    sampler, batcher = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
    return bool(getattr(sampler, "num_replicas", 1) > 1 or getattr(batcher, "num_processes", 1) > 1)


def _look_after(updates: int) -> int:
    """They grow apart, since the store keeps each."""
    early = (each for each in (*_FIRST_LOOKS, _TRAIL) if each > updates)
    return next(early, updates + min(3 * updates, max(1000, updates // 4)))
