"""The catalog of spans. Attributes are named `observatory.*`; every root carries `run`, `run_id` and `rank`."""

from typing import NamedTuple


class Span(NamedTuple):
    parent: str | None
    meaning: str
    attributes: str = ""


STEP, CALL, END, GC = "train.step", "pipeline.call", "run.end", "gc"
DENOISING_STEP = "denoising.step"
ROOTS = {"step": STEP, "evaluate": "evaluate", "predict": "predict", "save": "checkpoint"}  # by the interval's kind

_WORK = "step samples tokens values.NAME logged.NAME"
_OFFLOAD = "VIA.DIRECTION_bytes VIA.DIRECTION_seconds"
_MOVE = "what source target bytes outcome line"

CATALOG = {
    STEP: Span(None, "One optimizer step.", f"{_WORK} epochs loss learning_rate grad_norm mfu {_OFFLOAD}"),
    "data": Span(STEP, "Fetching the step's batches."),
    "forward": Span(STEP, "A micro-batch's forward pass."),
    "backward": Span(STEP, "A micro-batch's backward pass."),
    "wait": Span(STEP, "Waiting for other ranks."),
    "optimizer": Span(STEP, "Clipping, or the optimizer's step."),
    "log": Span(STEP, "Trainer's logging, with its callbacks."),
    "recovery": Span(STEP, "An attempt that ran out of memory, and the remedy after it."),
    GC: Span(STEP, "One of the 16 longest pauses. It also has `cpython.gc.generation`.", "collected phase"),
    "NAME": Span(STEP, "One of the last 32 blocks of `observatory.span`. Between steps it is a trace of its own."),
    "evaluate": Span(None, "An evaluation. Its values are the metrics.", _WORK),
    "predict": Span(None, "A prediction.", _WORK),
    "checkpoint": Span(None, "Saving a checkpoint.", "step"),
    "save": Span("checkpoint", "Writing the files. Under a step, the callbacks that follow a checkpoint."),
    "load": Span(None, "A `from_pretrained`.", _MOVE),
    "warmup": Span(None, "The allocator warmup of a load.", _MOVE),
    "move": Span(None, "A `Module.to`, `.cuda()` or `.cpu()`.", _MOVE),
    "dispatch": Span(None, "accelerate's `dispatch_model`.", _MOVE),
    CALL: Span(None, "One call of a pipeline.", f"pipeline steps outcome step peak_bytes.COMPONENT {_OFFLOAD}"),
    DENOISING_STEP: Span(CALL, "The denoiser's forward calls, and the scheduler's step after them."),
    "COMPONENT": Span(CALL, "A component at work, such as `unet`, `scheduler` or `vae.decode`."),
    END: Span(None, "How the run ended. It carries the findings that no step did.", "status"),
}
