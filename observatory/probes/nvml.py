"""What the NVIDIA driver says about this rank's GPU. A missing driver or an unsupported field is normal."""

import contextlib
from typing import Any

import torch

_THROTTLE_BITS = {"power": 0x4 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x8}


def uuid_of(device: torch.device) -> str | None:
    """NVML numbers its devices differently from CUDA, so they are matched by UUID."""
    if device.type in ("cpu", "meta", "xla", "mps") or torch.version.hip:
        return None
    backend = torch.get_device_module(device)
    if not backend.is_initialized():  # asking would create a context
        return None
    uuid = getattr(backend.get_device_properties(device), "uuid", None)
    return None if uuid is None else str(uuid)


class NvmlProbe:
    def __init__(self, nvml: Any, handle: object) -> None:
        self._nvml, self._handle = nvml, handle
        self._first_energy: float | None = None

    @classmethod
    def open(cls, uuid: str) -> "NvmlProbe | None":
        import pynvml

        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return None
        for name in (f"GPU-{uuid}", f"MIG-{uuid}", uuid):
            with contextlib.suppress(pynvml.NVMLError):
                return cls(pynvml, pynvml.nvmlDeviceGetHandleByUUID(name))
        pynvml.nvmlShutdown()
        return None

    def read(self) -> tuple[dict[str, float], dict[str, bool]]:
        nvml, values = self._nvml, {}
        if rates := self._ask("UtilizationRates"):
            values["utilization"] = rates.gpu / 100
        if memory := self._ask("MemoryInfo"):
            values |= {"memory_used_bytes": memory.used, "memory_total_bytes": memory.total}
        if (milliwatts := self._ask("PowerUsage")) is not None:
            values["power_watts"] = milliwatts / 1000
        if (millijoules := self._ask("TotalEnergyConsumption")) is not None:
            self._first_energy = millijoules if self._first_energy is None else self._first_energy
            values["energy_joules"] = (millijoules - self._first_energy) / 1000
        if (celsius := self._ask("TemperatureV Temperature", nvml.NVML_TEMPERATURE_GPU)) is not None:
            values["temperature_celsius"] = celsius
        clock = self._ask("ClockInfo", nvml.NVML_CLOCK_SM)
        if clock is not None and (most := self._ask("MaxClockInfo", nvml.NVML_CLOCK_SM)):
            values["clock_ratio"] = clock / most
        bits = self._ask("CurrentClocksEventReasons CurrentClocksThrottleReasons")
        return values, {} if bits is None else {reason: bool(bits & mask) for reason, mask in _THROTTLE_BITS.items()}

    def close(self) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            self._nvml.nvmlShutdown()

    def _ask(self, names: str, *args: object) -> Any:
        """The newer name first. Older drivers and bindings lack it, and the older one is due to be removed."""
        for name in names.split():
            if function := getattr(self._nvml, f"nvmlDeviceGet{name}", None):
                with contextlib.suppress(self._nvml.NVMLError):
                    return function(self._handle, *args)
        return None
