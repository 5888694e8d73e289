"""The remedies of a pipeline that decode a batch one image or one tile at a time."""

import weakref
from collections.abc import Callable
from typing import Any

from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.remedy import Remedy


class VaeSlicing(Remedy):
    switch = "vae-slicing"
    label = "VAE slicing"
    exact = False
    helps_in = ("vae",)
    _feature = "slicing"

    def __init__(self, gauges: Gauges, pipe: Callable[[], Any]) -> None:
        super().__init__(gauges)
        self._pipe = pipe
        self._vaes: weakref.WeakSet[Any] = weakref.WeakSet()  # the pipeline may have had several

    def obstacle(self, failure: Failure) -> str | None:
        vae = getattr(self._pipe(), "vae", None)
        if not hasattr(vae, f"use_{self._feature}"):
            return "this VAE cannot"
        if getattr(vae, f"use_{self._feature}"):
            return "it is on already"
        return "it decodes one image" if self._feature == "slicing" and failure.rows == 1 else None

    def caveat(self) -> str:
        return "images that are decoded one by one may round differently"

    def engage(self) -> None:
        vae = self._pipe().vae
        self._vaes.add(vae)
        getattr(vae, f"enable_{self._feature}")()

    def lift(self) -> None:
        while self._vaes:
            getattr(self._vaes.pop(), f"disable_{self._feature}")()


class VaeTiling(VaeSlicing):
    switch = "vae-tiling"
    label = "VAE tiling"
    exact = False
    _feature = "tiling"

    def caveat(self) -> str:
        return "tiles change the pixels"
