"""What the machine has. As a program it prints the hardware, since the leading process must not touch the device."""

import ast
import contextlib
import json
import os
import re
from importlib import metadata

from benchmarks.gpu_check.plan import ROOT, TEST_TOOLS

OPTIONAL = ("peft", "bitsandbytes", "diffusers", "lightning")
STAND_INS = ROOT / "benchmarks/gpu_check/stand_ins"
_NOT_NEEDED = ("opentelemetry", "orjson")  # no run exports, and json stands in


def is_rehearsal():
    return os.environ.get("GPU_CHECK_REHEARSAL") == "1"


def needed():
    listed = re.search(r"(?ms)^dependencies = (\[.*?^\])", (ROOT / "pyproject.toml").read_text())[1]
    names = [re.match(r"[\w.-]+", each)[0] for each in ast.literal_eval(listed)]
    return [name for name in names if not name.startswith(_NOT_NEEDED)] + list(TEST_TOOLS)


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def hardware():
    if is_rehearsal():
        import benchmarks.simulated  # which builds it, once for all groups  # noqa: F401
    import torch

    import tests.support.toys  # noqa: F401  (all groups need it)

    if is_rehearsal():
        return {"Device": "simulated"}
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no CUDA device. `make gpu-rehearsal` needs none.")
    free, total = torch.cuda.mem_get_info()
    found = {"Device": torch.cuda.get_device_name(), "CUDA": torch.version.cuda}
    found |= {"Memory, GiB": round(total / 2**30, 1), "Free, GiB": round(free / 2**30, 1)}
    with contextlib.suppress(Exception):  # the check is worth more than this line of its file
        import pynvml

        pynvml.nvmlInit()
        found["Driver"] = str(pynvml.nvmlSystemGetDriverVersion())
    return found


if __name__ == "__main__":
    print(json.dumps(hardware()))
