"""anyzero's own paths that have moved. tests/release shows that the table leaves none out."""

import subprocess
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec

import pytest

import anyzero
from anyzero.compat.importer import find_under_anyzero
from anyzero.compat.moved import MOVED

PACKAGES = {old: new for old, new in MOVED.items() if isinstance(new, str)}
PRIVATE_MODULES = [old for old in MOVED if old not in PACKAGES]

COUNT_RUNS = """
import collections, importlib, pkgutil, sys

runs = collections.Counter()

def count(event, arguments):
    if event == "exec" and "/src/anyzero/" in getattr(arguments[0], "co_filename", ""):
        runs[arguments[0].co_filename] += 1

sys.addaudithook(count)
for old, new in {packages!r}.items():
    package = importlib.import_module(f"anyzero.{{old}}")
    for inner in pkgutil.walk_packages(package.__path__, f"anyzero.{{old}}."):
        module = importlib.import_module(inner.name)
        assert module.__name__ == module.__spec__.name == inner.name.replace(old, new, 1)
        assert module is importlib.import_module(module.__name__)
print(len(runs), max(runs.values()))
"""


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


@pytest.mark.parametrize("old", PACKAGES)
def test_a_moved_package_is_the_module_at_its_new_path(old):
    new = import_module(f"anyzero.{PACKAGES[old]}")
    assert import_module(f"anyzero.{old}") is new and getattr(anyzero, old) is new


@pytest.mark.parametrize("old", PRIVATE_MODULES)
def test_every_name_of_a_private_module_is_there(old):
    module = import_module(f"anyzero.{old}")
    for home, names in MOVED[old].items():
        for name in names.split():
            before, _, after = name.partition("=")
            wanted = getattr(import_module(f"anyzero.{home}"), after or before)
            assert getattr(module, before) is wanted


def test_no_file_runs_twice_when_the_old_paths_are_imported_first():
    files, most_runs = map(int, python(COUNT_RUNS.format(packages=PACKAGES)))
    assert files > 100 and most_runs == 1


def test_the_old_path_of_the_plugin_hook_imports_no_torch():
    program = "import sys; from anyzero.plugins import hookimpl; print('torch' in sys.modules)"
    assert python(program) == ["False"]


def test_what_never_existed_is_missing_in_the_usual_ways():
    for name in ("nothing", "ops.nothing", "ops.adam.nothing", "zero.nothing"):
        assert find_spec(f"anyzero.{name}") is None
    with pytest.raises(ImportError, match="nothing"):
        from anyzero.ops.builder import nothing  # noqa: F401
    assert not hasattr(import_module("anyzero.engine"), "__all__")


def test_a_module_with_a_file_keeps_pythons_own_loader():
    module = import_module("anyzero.comm")
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


def test_a_folder_left_by_an_older_checkout_does_not_hide_a_path(tmp_path):
    (tmp_path / "initialization/__pycache__").mkdir(parents=True)
    assert find_under_anyzero("anyzero.initialization", [str(tmp_path)]).origin == "anyzero"
