"""The docs say what the product does. `make site` checks the links between their pages."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer
import yaml
from torch.distributed.run import get_args_parser

from docs import blocks
from docs.generate import pages
from observatory.cli.app import app
from observatory.core import findings, settings
from observatory.detectors import bottlenecks
from tests.support.cli import ROOT
from tests.support.programs import program

# A finding's code, with its step if it has one. After a step it may be a user's own.
CODE = re.compile(rf"(?:step \d+  )?(?<![\w-])({'|'.join(findings.CATALOG)}|(?<=\d  )\w+-[\w-]+)(?![\w-])")
BY_THE_CLOCK = bottlenecks.CODES | {"gc-scheduled", "remedy-cost", "slow-step", "stall"}
MEASURED = re.compile(r"^(Observatory|loss |[AB]: )|\d ?(%|[µm]?s\b|[KMG]iB)")


def stable(output):
    """The findings with their steps, the counts, and what the example itself prints. Not the wording of a finding."""
    found = {match[0] for match in CODE.finditer(output) if match[1] not in BY_THE_CLOCK}
    found |= set(re.findall(r"(?m)^Observatory: [A-Z]\w+|^  work .*", output))
    plain = [line for line in output.splitlines() if line[:1].strip() and not CODE.search(line)]
    return found, [line.split() for line in plain if not MEASURED.search(line)]


def differs(shown, real):
    """A busy machine may add a finding about time, but those that are shown must come."""
    return stable(shown) != stable(real) or not set(CODE.findall(shown)) <= set(CODE.findall(real))


def test_the_reference_pages_are_those_of_the_catalogs():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


def test_the_readme_lists_every_page_and_its_links_lead_somewhere():
    linked = {}
    for page in ROOT.glob("*.md"):
        linked[page.name] = set()
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)", page.read_text()):
            linked[page.name].add(target := ROOT / name)
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert set(ROOT.glob("docs/**/*.md")) <= linked["README.md"]


def test_the_code_blocks_run_and_print_what_is_shown(tmp_path):
    subprocess.run([sys.executable, "-m", "docs.blocks", "--json", tmp_path / "results"], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results").read_text())
    for page in blocks.runnable():
        result = results[str(page)]
        assert "error" not in result, f"{page}:\n{result['error']}"
        shown = [block.code for block in blocks.blocks(page) if block.is_output]
        for text, real in zip(shown, result["outputs"], strict=True):
            assert text.strip(), f"{page} has an empty output"
            assert not differs(text, real), f"{page} shows\n{text}\nbut prints\n{real}\nIf that is right: `make docs`"


@pytest.mark.parametrize(
    ("old", "new", "is_drift"),
    [
        ("step 5", "step 6", True),
        ("nonfinite-loss", "nonfinite-weights", True),
        ("16 steps", "15 steps", True),
        ("True", "False", True),
        ("input-bound", "slow-logging", True),
        ("3.6 s", "912 ms", False),
        ("The loss was nan.", "The loss is NaN.", False),
        ("input-bound", "input-bound, slowdown", False),
    ],
)
def test_only_what_is_stable_counts_as_drift(old, new, is_drift):
    shown = (
        "Observatory: step 5  nonfinite-loss\n  The loss was nan.\n"
        "Observatory: Finished, with warnings (input-bound).\n  work    16 steps\n  time    3.6 s\nSame weights: True\n"
    )
    assert differs(shown, shown.replace(old, new)) == is_drift


def check_command(words):
    while words and "=" in words[0]:
        name = words.pop(0).partition("=")[0]
        assert not name.startswith(settings.PREFIX) or name.removeprefix(settings.PREFIX).lower() in settings.OPTIONS
    match words:
        case ["observatory", name, *arguments]:
            typer.main.get_command(app).commands[name].make_context(name, list(arguments))
            if name == "run":
                check_command(arguments)
        case ["torchrun", *arguments]:
            get_args_parser().parse_args(arguments)
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
        case [".venv/bin/pytest", *arguments]:
            assert all((ROOT / word).exists() for word in arguments if word.startswith("tests/"))


@pytest.mark.parametrize("page", blocks.PAGES, ids=lambda page: page.stem)
def test_the_blocks_that_cannot_run_are_valid(page):
    assert page.read_text().count("```") == 2 * sum(block.is_fenced for block in blocks.blocks(page))
    for block in blocks.blocks(page):
        if block.is_run or block.language == "text":
            continue
        assert block.title.startswith("Not run: "), "give the block a language that is run, or say why it is not"
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
            for line in block.code.replace("\\\n", " ").splitlines():
                check_command(shlex.split(line, comments=True))
        elif block.language == "promql":
            rules = yaml.safe_dump({"groups": [{"name": "docs", "rules": [{"record": "x", "expr": block.code}]}]})
            subprocess.run([program("promtool"), "check", "rules", "/dev/stdin"], input=rules, text=True, check=True)
        else:
            compile(block.code, page.name, "exec")
