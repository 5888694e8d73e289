"""Programs that tests run: from the PATH, else from Debian packages that are unpacked into .cache."""

import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

CACHE = Path(__file__).parents[2] / ".cache" / "programs"
# Package lists of its own, so that no root is needed.
_APT = ["apt-get", "-qq", f"-oDir::State::Lists={CACHE}/lists", f"-oDir::Cache={CACHE}", "-oAPT::Sandbox::User=root"]
_OFFLINE = ("disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update")


def program(*names):
    """Prometheus, promtool or the Pushgateway, under any of its names."""
    return _find(names, CACHE / "usr/bin" / names[0], lambda: ["prometheus", "prometheus-pushgateway"])


def chromium():
    """Playwright's options to launch it headless, with no host to reach."""
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = _find(names, CACHE / "usr/lib/chromium/chromium", lambda: _not_installed("chromium", "fonts-dejavu-core"))
    flags = [*(f"--{flag}" for flag in _OFFLINE), "--host-resolver-rules=MAP * ~NOTFOUND"]
    libraries = {str(library.parent) for library in CACHE.glob("**/lib*.so*")}
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries), "XDG_DATA_HOME": f"{CACHE}/usr/share"}
    return {"executable_path": browser, "args": flags, "env": environment}


def _find(names, unpacked, packages):
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    (CACHE / "lists/partial").mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not unpacked.exists():
            assert shutil.which("apt-get"), f"put {names[0]} on the PATH"
            subprocess.run([*_APT, "update"], check=False)
            subprocess.run([*_APT, "download", *packages()], cwd=CACHE, check=True)
            for package in CACHE.glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, CACHE], check=True)
                package.unlink()
    return str(unpacked)


def _not_installed(*packages):
    """With what they depend on."""
    plan = subprocess.check_output([*_APT, "--simulate", "--no-install-recommends", "install", *packages], text=True)
    return [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
