"""Checks the docs against the code and against each other."""

import re

import pytest

from docs import generate
from tests.harness import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), ROOT / "monitoring" / "runbook.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub makes for the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields (file, anchor) for each link to a file of the project."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("name", generate.PAGES)
def test_a_generated_page_is_up_to_date(name):
    written = (generate.REFERENCE_DIR / name).read_text(encoding="utf-8")
    assert written == generate.render(name), "run `make docs`"


def test_every_link_has_a_target():
    broken = [
        (page.name, str(file), anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {file for file, _ in links(readme)}
    assert {page.resolve() for page in PAGES} - linked == {readme.resolve()}


def test_every_path_that_the_pages_and_the_source_name_exists():
    sources = [
        path for top in ("elasticd", "agent", "trainer") for path in (ROOT / top).rglob("*.py")
    ]
    pattern = r"(?<![\w/.-])(?:agent|elasticd|trainer|tests|docs)/[\w/-]+\.(?:py|md)\b"
    named = {
        name
        for path in [*PAGES, *sources]
        for name in re.findall(pattern, path.read_text(encoding="utf-8"))
    }
    assert "agent/core/events.py" in named
    assert [name for name in named if not (ROOT / name).exists()] == []
