import re

from docs.generate import pages
from tests.support.cli import ROOT


def test_the_reference_pages_are_those_of_the_catalogs():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "run `make docs`"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = {}
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        linked[page.name] = {(page.parent / target).resolve() for target in targets}
    assert [path for paths in linked.values() for path in paths if not path.exists()] == []
    assert set(ROOT.glob("docs/*.md")) <= linked["README.md"]
