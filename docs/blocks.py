"""Runs the code blocks of the docs and the README, and refreshes the outputs that they show: `make docs`.

Each page gets a process and an empty folder. A block's language and title say what is done with it:

    python                   is run, in one namespace for the page
    sh                       is run by bash, and must exit with 0
    python title="NAME.py"   is saved under that name, for a later block to run
    text title="Output"      shows what the block before it printed
    title="Not run: ..."     needs what a test lacks, so tests/test_docs.py checks its syntax and flags

Python in a `<!-- setup ... -->` comment is run and not shown.
"""

import argparse
import faulthandler
import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(
    r'^```(?P<language>\w*)(?: title="(?P<title>.*?)")?\n(?P<code>.*?)^```$|^<!-- setup\n(?P<setup>.*?)^-->$',
    re.MULTILINE | re.DOTALL,
)
_LIBRARIES_LOG = re.compile(r"^(\{'(loss|eval_loss|train_runtime)'|\[INFO\] ).*\n", re.MULTILINE)


class Block(NamedTuple):
    language: str
    title: str
    code: str
    span: tuple[int, int]
    is_fenced: bool = True

    @property
    def is_run(self):
        return self.language in ("python", "sh") and not self.title.startswith("Not run")

    @property
    def is_output(self):
        return self.title == "Output"


def blocks(page):
    return [
        Block("python", "", found["setup"], found.span("setup"), is_fenced=False)
        if found["setup"]
        else Block(found["language"], found["title"] or "", found["code"], found.span("code"))
        for found in _BLOCK.finditer(page.read_text(encoding="utf-8"))
    ]


def runnable():
    return [page for page in PAGES if any(block.is_run for block in blocks(page))]


def _run_page(page, folder, result):
    """Writes to `result` the real text of each output block."""
    faulthandler.dump_traceback_later(300, exit=True, file=os.dup(2))
    os.chdir(folder)
    log = result.with_suffix(".log")
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    namespace, outputs, printed = {"__name__": "__main__"}, [], ""
    with log.open(encoding="utf-8") as reader:
        for block in blocks(page):
            if block.is_output:
                lines = _LIBRARIES_LOG.sub("", printed).replace(f"{folder}/", "").strip("\n").splitlines()
                outputs.append("".join(f"{line.rstrip()}\n" for line in lines))
            elif block.title.endswith(".py"):
                Path(block.title).write_text(block.code, encoding="utf-8")
            elif block.is_run and block.language == "sh":
                subprocess.run(["bash", "-euo", "pipefail", "-c", block.code], check=True)
            elif block.is_run:
                exec(compile(block.code, page.name, "exec"), namespace)
            printed = reader.read()
    result.write_text(json.dumps(outputs))


def _in_a_fork(page):
    with tempfile.TemporaryDirectory() as temporary:
        folder, result = Path(temporary).resolve() / "work", Path(temporary, "result")
        folder.mkdir()
        process = multiprocessing.get_context("fork").Process(target=_run_page, args=(page, folder, result))
        process.start()
        process.join()
        log = result.with_suffix(".log").read_text(encoding="utf-8")
        failed = process.exitcode or "probe-failed" in log
        return {"error": log[-4000:] or "It hung."} if failed else {"outputs": json.loads(result.read_text())}


def run(pages):
    """Returns each page's `outputs` or `error`. It imports the libraries once, so it needs a fresh process."""
    for name in [name for name in os.environ if name.startswith(("OBSERVATORY_", "OTEL_"))]:
        del os.environ[name]
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", COLUMNS="110")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(TRANSFORMERS_VERBOSITY="error", DIFFUSERS_VERBOSITY="error")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    sys.path.append(str(ROOT / "examples"))

    gc.disable()  # while the libraries load, which nearly halves that time
    import torch._dynamo  # noqa: F401

    gc.freeze()
    gc.enable()
    # The simulated device must be installed before transformers is imported.
    results = {page: _in_a_fork(page) for page in pages if "simdev.install()" in page.read_text(encoding="utf-8")}
    gc.disable()
    import small_job  # noqa: F401

    gc.freeze()
    gc.enable()
    return results | {page: _in_a_fork(page) for page in pages if page not in results}


def _wording(text):
    """Without the measurements, which differ in each run and would only make noise in a diff."""
    text = re.sub(r"(?m)^  (time|parts) .*(\n {10}.*)*|\d{8}-\d{6}-\S+", "", text)
    return re.sub(r"[-+]?\d[\d,.]* ?(%|[µmu]?s\b|[KMG]iB|\w+/s)", "", text).split()


def refresh(page, outputs):
    text = page.read_text(encoding="utf-8")
    shown = [block for block in blocks(page) if block.is_output]
    for block, real in reversed(list(zip(shown, outputs, strict=True))):
        if _wording(block.code) != _wording(real):
            text = text[: block.span[0]] + real + text[block.span[1] :]
    page.write_text(text, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=lambda name: Path(name).resolve(), help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there, and change no page")
    options = parser.parse_args()
    results = run(options.pages or runnable())
    if options.json:
        options.json.write_text(json.dumps({str(page): result for page, result in results.items()}))
        return
    for page, result in results.items():
        if "outputs" in result:
            refresh(page, result["outputs"])
    sys.exit("\n".join(f"{page}:\n{result['error']}" for page, result in results.items() if "error" in result) or None)


if __name__ == "__main__":
    main()
