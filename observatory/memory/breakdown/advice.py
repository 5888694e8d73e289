"""The smallest change with which a step fits the device without any remedy."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from observatory.core.text import size
from observatory.memory.breakdown.demand import Demand

_MARGINS = (1.25, 1.0)  # for the allocator's rounding and fragmentation. The second serves where the first finds none.
_OTHER_TRAINING = "Adafactor is another optimizer, so tune the learning rate again."


class Advice(NamedTuple):
    text: str
    arguments: dict[str, Any] | None = None

    def evidence(self) -> dict[str, Any]:
        return {"arguments": self.arguments} if self.arguments else {}


@dataclass(frozen=True)
class Options:
    """What a script can change. Under Trainer they are shared, and advice is then given as TrainingArguments."""

    rows: int  # of a micro-batch
    accumulation: int | None = None  # None where the optimizer cannot accumulate
    checkpointing: dict[str, Any] | None = None  # the arguments that turn it on, if the model has it and it is off
    fused: dict[str, Any] | None = None
    adafactor: dict[str, Any] | None = None


class Change(NamedTuple):
    parts: int
    checkpointing: bool
    optimizer: str | None  # "fused" or "adafactor"


def smallest_change(demand: Demand, capacity: int, options: Options) -> Change | None:
    """A smaller micro-batch comes before recomputing, and both before another optimizer."""
    changes = list(_changes(demand, options))
    for is_adafactor in (False, True):
        for margin in _MARGINS:
            for change, changed in changes:
                if (change.optimizer == "adafactor") == is_adafactor and changed.peak(change.parts, margin) <= capacity:
                    return change
    return None


def _changes(demand: Demand, options: Options) -> Iterator[tuple[Change, Demand]]:
    optimizers: dict[str | None, Demand] = {None: demand}
    if options.fused is not None:
        optimizers["fused"] = demand.with_fused_update()
    if options.adafactor is not None:
        optimizers["adafactor"] = demand.with_adafactor()
    divisors = [parts for parts in range(1, options.rows + 1) if options.rows % parts == 0]
    recomputing = [False, True] if options.checkpointing is not None else [False]
    if demand.is_guess:
        divisors, recomputing = divisors[-1:], recomputing[-1:]
    for checkpointing in recomputing:
        for optimizer, changed in optimizers.items():
            for change in (Change(parts, checkpointing, optimizer) for parts in divisors):
                if change != Change(1, False, None):  # which has just failed, whatever the estimate says
                    yield change, changed.with_checkpointing() if checkpointing else changed


def as_arguments(change: Change, options: Options) -> Advice:
    arguments: dict[str, Any] = {}
    if change.parts > 1:
        arguments["per_device_train_batch_size"] = options.rows // change.parts
        if options.accumulation:
            arguments["gradient_accumulation_steps"] = options.accumulation * change.parts
    arguments |= options.checkpointing or {} if change.checkpointing else {}
    arguments |= getattr(options, change.optimizer) if change.optimizer else {}
    spelled = (f"{name}={json.dumps(value) if isinstance(value, str) else value}" for name, value in arguments.items())
    return Advice(f"{', '.join(spelled)}. {_OTHER_TRAINING * (change.optimizer == 'adafactor')}".strip(), arguments)


def in_words(change: Change, smaller_batch: Callable[[int], str]) -> Advice:
    sentences = (
        smaller_batch(change.parts) if change.parts > 1 else "",
        "Checkpoint the activations of each layer, as with torch.utils.checkpoint." * change.checkpointing,
        "Give the optimizer fused=True." * (change.optimizer == "fused"),
        f"Use torch.optim.Adafactor. {_OTHER_TRAINING}" * (change.optimizer == "adafactor"),
    )
    return Advice(" ".join(filter(None, sentences)))


def when_nothing_fits(demand: Demand, capacity: int, rows: int) -> Advice:
    if (least := demand.resting + demand.gradients) >= capacity:
        return Advice(
            f"No batch size fits: weights and gradients alone take {size(least)}, {size(least - capacity)} too much. "
            "Train fewer parameters, as with LoRA, load in bfloat16, or use a larger device."
        )
    needed, room = demand.peak(rows) - demand.fixed, capacity - demand.fixed
    if room <= 0:
        return Advice(
            f"No batch size fits: weights, gradients and optimizer state take {size(demand.fixed)}. "
            "Train fewer parameters, as with LoRA, load in bfloat16, or use a larger device."
        )
    return Advice(
        f"No batch size is sure to fit: a step on one row needs about {size(needed)}, and weights, gradients and "
        f"optimizer state leave {size(room)}. Use shorter rows, fewer trained parameters, or a larger device."
    )
