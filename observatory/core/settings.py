"""Every setting is a keyword and an OBSERVATORY_* variable, and the keyword wins."""

import logging
import os
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from observatory.core import parsing
from observatory.core.errors import SettingsError
from observatory.core.privacy import HIDDEN, describe, quoted
from observatory.core.text import name_of, nearest

PREFIX = "OBSERVATORY_"
# What Kubernetes sets in every pod beside a service named "observatory".
_INJECTED = re.compile(r"OBSERVATORY_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)")

SWITCHES = {
    "steps": "Correcting the number of steps, the schedule, and the last, shorter step of an epoch.",
    "resume": "Resuming at the true position in the data, with the saved RNG state and all weights.",
    "torn-checkpoints": "Skipping, or refusing, an incomplete checkpoint on a resume.",
    "loss-weight": "Rescaling a loss that Trainer normalizes wrongly under gradient accumulation.",
    "shift-labels": "Shifting the labels of a causal model's subclass under label smoothing.",
    "skip-update": "Skipping an update with non-finite gradients, and stopping after `max_skips` of them.",
    "stale-gradients": "Clearing the gradients of parameters that are in the optimizer but not in the model.",
    "nonfinite-checkpoints": "Setting aside a checkpoint with non-finite weights.",
    "reclaim": "Collecting garbage, clearing the allocator's cache and trimming the host heap.",
    "replay": "Retrying after an out-of-memory error. Without it, such an error triggers none of the remedies below.",
    "retry-operator": "Retrying the operator that ran out of memory, after offloading activations to the host.",
    "sliced-loss": "Computing a language model's cross-entropy in slices of tokens when memory is short.",
    "fused-loss": "Computing that loss without ever holding all logits, which rounds differently.",
    "checkpointing": "Turning on activation checkpointing when memory is short.",
    "offload-activations": "Offloading activations to the host when memory is short.",
    "offload-optimizer": "Offloading optimizer state to the host when memory is short.",
    "offload-weights": "Offloading weights to the host, in training and in pipelines.",
    "split": "Splitting a micro-batch that does not fit, in training and in evaluation.",
    "last-checkpoint": "Saving a checkpoint before the run dies for lack of memory.",
    "gc-schedule": "Freezing long-lived objects, so that garbage collections pass over them.",
    "warmup": "Continuing a model load whose allocator warmup ran out of memory.",
    "vae-slicing": "VAE slicing: decoding a pipeline's images one by one when memory is short.",
    "execution-device": "Resolving a pipeline's device without its components on `meta`.",
    "group-offload": "Correcting group offload: another model's files, methods other than `forward`, and saving.",
}
_INEXACT = ("split", "fused-loss", "vae-slicing")
_EXTENSIONS = ("on_finding", "detectors", "sinks")
_is_trying_to_pickle = ContextVar("is_trying_to_pickle", default=False)


def _setting(
    default: object, parse: Callable[[object], object], meaning: str, *, variable: bool = True, secret: bool = False
) -> Any:
    return field(default=default, repr=not secret, metadata={"parse": parse, "help": meaning, "variable": variable})


@dataclass(frozen=True)
class Settings:
    mode: str = _setting(
        "fix", parsing.one_of(("fix", "watch")), "`fix` corrects and protects. `watch` reports and changes nothing."
    )
    disable: frozenset[str] = _setting(
        frozenset(), parsing.some_of(SWITCHES), "Corrections and remedies to turn off; their faults are still reported."
    )
    exact: bool = _setting(
        False,
        parsing.flag,
        "Forbid the memory remedies that change results, and reproduce the RNG of DataLoader workers on a resume.",
    )
    vae_tiling: bool = _setting(False, parsing.flag, "Allow a pipeline to decode in tiles, which changes pixels.")
    max_slowdown: float | None = _setting(
        None, parsing.factor, "Stop with a checkpoint when remedies make steps this many times slower."
    )
    max_skips: int = _setting(5, parsing.count, "Stop after this many skipped updates in a row.")
    save_on_signal: tuple[str, ...] = _setting(
        (), parsing.signal_names, "At this signal, such as `USR1` or `TERM`, save a checkpoint before the job ends."
    )
    pressure_threshold: float = _setting(
        0.9, parsing.share, "The share of memory in use that counts as memory pressure."
    )
    host_memory_limit: int | None = _setting(
        None, parsing.byte_count, "A host memory limit that the process cannot detect, such as a scheduler's."
    )
    dir: Path | None = _setting(None, parsing.path, "The folder of records. Default: `_observatory` in `output_dir`.")
    run_name: str | None = _setting(
        None, parsing.label, "The `run` label. Default: Trainer's `run_name`, else the name of `output_dir`."
    )
    summary: bool = _setting(True, parsing.flag, "Print a summary to standard error when a run ends.")
    sample_interval: float = _setting(5.0, parsing.seconds, "Seconds between readings of the host and of NVML.")
    stall_after: float = _setting(10.0, parsing.seconds, "The shortest time without a step that can count as a stall.")
    peak_flops: float | None = _setting(
        None, parsing.flops, "One device's peak FLOP/s, for MFU. Known for common data-centre GPUs in 16 bits."
    )
    prometheus_port: int | None = _setting(None, parsing.port, "Serve `/metrics` on this port plus the local rank.")
    prometheus_host: str = _setting("127.0.0.1", parsing.host, "The address that the endpoint listens on.")
    prometheus_textfile: Path | None = _setting(
        None, parsing.path, "Write metrics to this `.prom` file, or into this folder, for node_exporter."
    )
    pushgateway_url: str | None = _setting(None, parsing.url, "Push metrics to this Pushgateway.", secret=True)
    webhook_url: str | None = _setting(
        None, parsing.webhook, "Post to this address when a run warns, stalls, diverges, dies or ends.", secret=True
    )
    traces_per_second: float = _setting(20.0, parsing.positive, "Above this many steps a second, traces are sampled.")
    rank_stride: int = _setting(
        1, parsing.count, "Only every nth rank exports traces and all metrics. The others export the core metrics."
    )
    wandb: bool | None = _setting(
        None, parsing.flag, "Log to the active wandb run. Default: when Trainer reports to wandb."
    )
    tracer_provider: Any = _setting(
        None, parsing.having("get_tracer"), "Your OpenTelemetry provider for spans.", variable=False, secret=True
    )
    meter_provider: Any = _setting(
        None, parsing.having("get_meter"), "Your OpenTelemetry provider for metrics.", variable=False, secret=True
    )
    on_finding: tuple[Any, ...] = _setting(
        (), parsing.callables(None, "a Finding"), "Your function, which is called with each `Finding`.", variable=False
    )
    detectors: tuple[Any, ...] = _setting(
        (),
        parsing.callables("detect", "an event"),
        "Your own detectors, which turn events into findings.",
        variable=False,
    )
    sinks: tuple[Any, ...] = _setting(
        (), parsing.callables("write", "a list of events"), "Your own sinks, which get every event.", variable=False
    )
    given: frozenset[str] = frozenset()  # the names that came as keywords

    @classmethod
    def load(cls, keywords: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> "Settings":
        for name in keywords.keys() - OPTIONS.keys():
            raise SettingsError(f"Unknown setting {name!r}. Did you mean {nearest(name, OPTIONS)!r}?")
        typed = {name: (name, value) for name, value in keywords.items() if not _is_blank(value)}
        values = {name: _parse(name, *source) for name, source in (_variables(environ) | typed).items()}
        return cls(**values, given=frozenset(typed))

    @classmethod
    def merged(cls, members: Iterable["Settings"]) -> "Settings":
        """For callbacks that share a run: the first to give a keyword wins, and their extensions add up."""
        merged, *others = members
        for other in others:
            added = {name: getattr(other, name) for name in other.given - merged.given}
            for name in _EXTENSIONS:
                known = getattr(merged, name)
                added[name] = (*known, *(each for each in getattr(other, name) if not _is_among(each, known)))
            merged = replace(merged, **added, given=merged.given | other.given)
        return merged

    def allows(self, switch: str) -> bool:
        return self.mode == "fix" and switch not in self.disable and not (self.exact and switch in _INEXACT)

    def why_not(self, switch: str) -> str:
        """The action of a finding whose correction this object forbids."""
        if self.mode == "watch":
            return 'Nothing was changed, because mode="watch".'
        cause = f"{switch!r} is in `disable`" if switch in self.disable else "exact=True"
        return f"Nothing was changed, because {cause}."

    def __getstate__(self) -> dict[str, object]:
        # Providers hold locks and threads. A copy in another process exports by the OTEL_* variables.
        extensions = {name: tuple(filter(_can_pickle, getattr(self, name))) for name in _EXTENSIONS}
        return vars(self) | {"tracer_provider": None, "meter_provider": None} | extensions

    def __deepcopy__(self, memo: object) -> "Settings":
        return self


OPTIONS = {option.name: option for option in fields(Settings) if option.metadata}


def _is_among(target: object, others: Iterable[object]) -> bool:
    """Two bound methods are equal but not identical. Two empty sinks may be equal, and are not the same."""
    return any(target is other or (hasattr(target, "__self__") and target == other) for other in others)


def _can_pickle(target: object) -> bool:
    if _is_trying_to_pickle.get():  # it refers back to its callback
        return False
    token = _is_trying_to_pickle.set(True)
    try:
        pickle.dumps(target)
    except Exception:
        message = "Observatory: %s cannot be pickled, so the pickled copy of the callback goes without it."
        logging.getLogger("observatory").warning(message, name_of(target))
        return False
    finally:
        _is_trying_to_pickle.reset(token)
    return True


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _variables(environ: Mapping[str, str]) -> dict[str, tuple[str, object]]:
    names = {PREFIX + name.upper(): name for name, option in OPTIONS.items() if option.metadata["variable"]}
    found: dict[str, tuple[str, object]] = {}
    for variable, raw in environ.items():
        if not variable.startswith(PREFIX) or _INJECTED.fullmatch(variable) or raw.startswith("tcp://"):
            continue
        if _is_blank(value := parsing.unquoted(raw)):
            continue
        if variable not in names:
            guess = nearest(variable.removeprefix(PREFIX).lower(), names.values())
            raise SettingsError(f"Unknown variable {variable}. Did you mean {PREFIX}{guess.upper()}?")
        found[names[variable]] = (variable, value)
    return found


def _parse(name: str, source: str, value: object) -> Any:
    try:
        return OPTIONS[name].metadata["parse"](value)
    except ValueError as error:
        cause = describe(error)
    raise SettingsError(f"{source}={quoted(value) if OPTIONS[name].repr else HIDDEN}: {cause}.")
