"""Every relative link in the README and the manual leads to a file, and to a heading if it names one."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))


def prose(page):
    return "".join(re.split(r"^```.*\n", page.read_text(), flags=re.MULTILINE)[::2])


def anchors(page):
    """GitHub puts a heading in lower case, drops its punctuation and turns its spaces into dashes."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "examples/README.md", *MANUAL], ids=lambda p: p.name
)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in MANUAL if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# One, `two`\n```sh\n# comment\n```\n"
        "[a](#one-two) [b](page.md#comment) [c](gone.md) [d](https://example.org)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]
