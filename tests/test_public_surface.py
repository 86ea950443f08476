"""What is public stays as it was promised, and nothing outside the core uses the rest."""

import ast
import re

import pytest

from anyzero.compat.paths import EXPORTS
from anyzero.tools.scaffold import write_backend
from tests.support.environments import REPOSITORY
from tests.support.markdown import PAGES, code_blocks
from tests.surface import SNAPSHOT, describe, differences, entries
from tests.surface.decisions import LIGHTNING_MODULES, MODULES

BREAKS = (
    "These can break programs and plugins. Undo them, or keep the old form working too. Only an "
    "optional argument at the end of a function that no backend overrides, or building what was "
    "not built, is safe:"
)
ADDITIONS = "These break nothing, but once released they must work for ever. Are they meant?"
REWRITE = "To accept the differences, run: python -m tests.surface"


def test_the_surface_is_as_promised():
    breaks, additions = differences(SNAPSHOT.read_text(), describe())
    found = {BREAKS: breaks, ADDITIONS: additions}
    if parts := ["\n  ".join([heading, *lines]) for heading, lines in found.items() if lines]:
        pytest.fail("\n".join([*parts, REWRITE]), pytrace=False)


def test_breaks_are_told_from_additions():
    promised = "A: class\nA.gone: attribute\nA.same: def(self)\n\nf: def(x=1)\n"
    present = (
        "A: class\nA.must: abstract def(self)\nA.same: def(self)\n\nf: def(x=2)\n"
        "B: class\nB.must: abstract def(self)\n"
    )
    breaks, additions = differences(promised, present)
    assert breaks == [
        "removed A.gone: attribute",
        "required of every subclass A.must: abstract def(self)",
        "changed f: def(x=1) -> def(x=2)",
    ]
    assert additions == ["added B: class", "added B.must: abstract def(self)"]


def names_used(source):
    """The paths under anyzero that it imports, or reaches through the attributes of an import."""
    nodes, imported = list(ast.walk(ast.parse(source))), {"anyzero": "anyzero"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    used = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and re.fullmatch(r"[\w.]+", rest):
                used.add(f"{imported[first]}.{rest}")
    return {name for name in used if name.startswith("anyzero.")}


@pytest.fixture(scope="module")
def private_names():
    """Gives the private ones among the names that a source uses."""
    promised = {re.sub("^deepspeed", "anyzero", name) for name in entries(SNAPSHOT.read_text())}
    packages = {*MODULES, *LIGHTNING_MODULES, "anyzero.compat", "anyzero.hal"}
    packages |= {f"anyzero.{path}" for path in EXPORTS if path}  # DeepSpeed's import paths

    def is_public(name):
        owner, _, last = name.rpartition(".")
        is_a_member = owner not in packages and owner in promised and not last.startswith("_")
        return name in promised or name in packages or is_a_member

    return lambda source: sorted(name for name in names_used(source) if not is_public(name))


def test_a_private_name_is_seen_however_it_is_reached(private_names):
    source = """
import anyzero.optim
from anyzero import ops as o, zero
from anyzero.comm.collectives import Call
o.AdamOp, o.reference, zero.Init, anyzero.zero.flat, anyzero.Engine._phase
"""
    private = "Engine._phase comm.collectives.Call ops.reference optim zero.flat"
    assert private_names(source) == [f"anyzero.{name}" for name in private.split()]


def test_backends_examples_and_the_scaffold_use_only_public_names(private_names, tmp_path):
    write_backend("acme", tmp_path)
    for files in (
        REPOSITORY.glob("backends/*/src/**/*.py"),
        REPOSITORY.glob("examples/**/*.py"),
        tmp_path.rglob("*.py"),
    ):
        found = {file: private_names(file.read_text()) for file in files}
        assert found
        assert not {file: names for file, names in found.items() if names}


def test_the_manuals_code_uses_only_public_names(private_names):
    blocks = [(page, code) for page in PAGES for code in code_blocks(page, "python")]
    assert blocks
    assert not [(page, names) for page, code in blocks if (names := private_names(code))]
