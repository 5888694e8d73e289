"""Tries a pipeline's call again, each time with a further remedy."""

from contextlib import nullcontext
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.integrations.diffusers import components, group_offload
from observatory.integrations.diffusers.call_trace import CallTrace
from observatory.integrations.diffusers.fallback import Fallback
from observatory.integrations.diffusers.offload import is_misplaced
from observatory.integrations.diffusers.rewind import Rewind
from observatory.memory.failure import Failure


class Retries:
    def __init__(self, pipe: Any, fallback: Fallback, trace: CallTrace, rewind: Rewind | None, probe: Call) -> None:
        """`probe` calls what must not raise into the user's call."""
        self._pipe, self._fallback, self._trace, self._rewind, self._probe = pipe, fallback, trace, rewind, probe

    def until_it_fits(self, attempt: Call) -> Any:
        fallback, trace = self._fallback, self._trace
        story, climbed, last, height = None, False, None, fallback.ladder.height
        while True:
            at_rest = fallback.offload.gauges.used()
            try:
                with torch.compiler.set_stance("force_eager") if fallback.offload.is_uncompiled else nullcontext():
                    output = attempt()
                break
            except Exception as error:
                # A model that uses a weight outside its own layer trips over the finer modes of offload.
                tripped, broke = fallback.offload.tripped(error), fallback.offload.breaks_graph(error)
                if not (is_oom(error) or tripped or broke or (climbed and is_misplaced(error))):
                    raise
                if broke and not story:
                    story = f"The hooks of {fallback.offload.mode} broke a graph that was compiled whole."
                if tripped and not story:
                    story = f"{tripped} met tensors on two devices under {fallback.offload.mode}."
                phase = "vae" if (trace.component or "").startswith("vae") and not tripped else "call"
                failure = fallback.failure_of(error, phase, trace.rows, trace.elements)
                last = failure if is_oom(error) or last is None else last
                is_first, story = story is None, story or fallback.what_happened(failure, trace.component)
                trace.begin_again()
                if not (self._rewind and self._probe(self._prepare, self._rewind, last, is_first, tripped, broke)):
                    fallback.give_up(story)
                    self._probe(fallback.step_down_to, height)
                    raise
                climbed |= broke or not is_first
                trace.peaks.transient.clear()
            trace.resume()
        if story:
            fallback.report(story, climbed)
        peak = trace.peak
        self._probe(fallback.after_call, peak and peak - at_rest, trace.elements, story is None)
        return output

    def _prepare(self, rewind: Rewind, failure: Failure, is_first: bool, tripped: str | None, broke: bool) -> bool:
        fallback = self._fallback
        for module in components.modules_of(self._pipe).values():
            group_offload.send_home(module)
        if broke:
            if not fallback.uncompile():
                return False
        elif not (is_first or (tripped and fallback.offload.coarsen(tripped)) or fallback.climb(failure)):
            return False
        rewind.restore(self._pipe)
        fallback.reclaim()
        return True
