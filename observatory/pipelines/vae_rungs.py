"""The rungs of a pipeline that decode in parts."""

from collections.abc import Callable
from typing import Any

from observatory.remedies.rung import Failure, Gauges, Rung


class VaeSlicing(Rung):
    switch = "vae-slicing"
    label = "VAE slicing"
    helps_in = ("vae",)
    _feature = "slicing"

    def __init__(self, gauges: Gauges, pipe: Callable[[], Any]) -> None:
        super().__init__(gauges)
        self._pipe = pipe
        self._vae: Any = None

    def obstacle(self, failure: Failure) -> str | None:
        vae = getattr(self._pipe(), "vae", None)
        if not hasattr(vae, f"use_{self._feature}"):
            return "this VAE cannot"
        if getattr(vae, f"use_{self._feature}"):
            return "it is on already"
        return "it decodes one image" if self._feature == "slicing" and failure.rows == 1 else None

    def engage(self) -> None:
        self._vae = self._pipe().vae
        getattr(self._vae, f"enable_{self._feature}")()

    def lift(self) -> None:
        vae, self._vae = self._vae, None
        getattr(vae, f"disable_{self._feature}")()


class VaeTiling(VaeSlicing):
    switch = "vae-tiling"
    label = "VAE tiling"
    exact = False
    _feature = "tiling"
