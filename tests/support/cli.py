import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-m", "observatory", *map(str, arguments)]


def observatory(*arguments, code=0, **options):
    """Runs the real command, and checks its exit code."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command(*arguments), capture_output=True, text=True, env=environment, timeout=240, **options)
    assert done.returncode == code, done.stderr[-3000:]
    return done
