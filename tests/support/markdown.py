"""The project's Markdown files, and the code in them."""

import re

from tests.support.environments import REPOSITORY

_PLACES = ("*.md", "docs/*.md", "core/*.md", "drop-in/*.md", "backends/*/*.md", "examples/*/*.md")
PAGES = sorted(page for pattern in _PLACES for page in REPOSITORY.glob(pattern))
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def code_blocks(page, language):
    blocks = _FENCED.findall(page.read_text(encoding="utf-8"))
    return [code for label, code in blocks if label == language]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))
