"""The manual's links lead somewhere, and what it quotes is what the product says."""

import ast
import re
from urllib.parse import unquote

import pytest

from tests.support.environments import REPOSITORY
from tests.support.markdown import PAGES, prose


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each as a file and an anchor, which may be empty."""
    for target in re.findall(r"]\(([^)\s]+)\)", prose(page)):
        if not re.match(r"\w+:", target):
            path, _, anchor = unquote(target).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_resolves(page):
    assert not broken_links(page)


def test_a_broken_link_is_seen(tmp_path):
    page = tmp_path / "a.md"
    links = "[x](#its-zeroinit) [x](a.md#code) [x](b.md) [x](https://example.org)"
    page.write_text(f"# Its `zero.Init`\n{links}\n```sh\n# code\n```\n")
    assert broken_links(page) == [("a.md", "code"), ("b.md", "")]


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in relative_links(REPOSITORY / "README.md")}
    assert not set(REPOSITORY.resolve().glob("docs/*.md")) - linked


def test_the_architecture_names_real_files_and_classes():
    page, source = prose(REPOSITORY / "docs/architecture.md"), REPOSITORY / "core/src/anyzero"
    page = page.partition("## Packaging")[0].replace("`core/src/anyzero/`", "")
    paths = re.findall(r"`(\w+/[\w/]+(?:\.py|/))`", page)
    assert paths and not [path for path in paths if not (source / path).exists()]
    code = "\n".join(file.read_text(encoding="utf-8") for file in source.rglob("*.py"))
    members = re.findall(r"`([A-Z][a-z]\w+)\.(\w+)`", page)
    assert members
    for owner, member in members:
        body = re.search(rf"^class {owner}\b.*?(?=^\w|\Z)", code, re.M | re.S)
        assert body and re.search(rf"(def |self\.){member}\b", body[0]), (owner, member)


def test_troubleshooting_quotes_real_messages():
    strings = "\n".join(
        node.value
        for file in REPOSITORY.glob("core/src/**/*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    tables = prose(REPOSITORY / "docs/troubleshooting.md").partition("## With no message")[0]
    quotes = re.findall("`(.*?)`", " ".join(re.findall(r"^\| (`.*?`) \|", tables, re.M)))
    assert quotes
    assert not [quote for quote in quotes if any(p not in strings for p in quote.split("…"))]
