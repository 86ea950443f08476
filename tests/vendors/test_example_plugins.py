"""The plugins under examples/ work with a core that has no code for them."""

import re
import sys

import pytest

import anyzero
from anyzero.hal.plugins.discovery import find_plugin
from tests.plugins.fakes import Site
from tests.vendors import example_stand_ins, published
from tests.vendors.example_stand_ins import create_mlu, create_sdaa, project_of
from tests.vendors.stand_in import OnStandIn

EXAMPLES = {"mlu": (create_mlu, "cncl"), "sdaa": (create_sdaa, "tccl")}
each_example = pytest.mark.parametrize("name", EXAMPLES)


def site_with(name, folder):
    """The example, under the entry point that its own pyproject.toml declares."""
    declared = (project_of(name) / "pyproject.toml").read_text()
    entry_point = re.search(r"\[project.entry-points.anyzero\]\n(.+)", declared)[1]
    site = Site(folder)
    site.add_distribution(f"anyzero-{name}", "anyzero", entry_point.replace('"', ""), "unused", "")
    package = f"anyzero_{name}"
    (site.folder / package).symlink_to(project_of(name) / "src" / package)
    return site


def reason_of(name):
    return find_plugin(name).status, find_plugin(name).reason


def selected():
    accelerator = anyzero.get_accelerator()
    return type(accelerator).__module__, accelerator.device_name(0)


@each_example
def test_it_is_found_and_is_selected_once_its_vendors_package_is_there(tmp_path, name):
    site = site_with(name, tmp_path)
    status, reason = site.run(reason_of, name)
    assert status == "no-device" and f"torch_{name} is not installed" in reason
    assert site.run(selected) == ("anyzero_cpu.accelerator", "cpu")
    stand_in = f"import {example_stand_ins.__name__} as s; s.import_torch_{name}()"
    (site.folder / f"torch_{name}.py").write_text(stand_in)
    assert site.run(selected) == (f"anyzero_{name}.accelerator", f"{name}:0")


@each_example
def test_it_conforms_and_trains_on_a_stand_in(tmp_path, name):
    factory, library = EXAMPLES[name]
    backend = OnStandIn(tmp_path, factory, without="fp64")
    groups = "devices dtypes rng memory streams pinning graphs tooling report"
    only = (*groups.split(), "ops.builders", "ops.adam.fp32", "ops.norm.fp32", "collectives.setup")
    results = backend.conform(only=only)
    assert results["ops.adam.fp32"].passed
    assert results["collectives.setup"].detail == f"TorchCollectives over {library}"
    backend.assert_trains()


def departures_from(accelerator, definitions):
    mlu = sys.modules["torch_mlu.mlu"]
    found = published.departures_from(definitions, mlu, ["cnpx"])
    return found + published.departures_from(definitions, mlu.cnpx)


def test_the_mlu_stand_in_has_only_what_the_published_source_has(tmp_path):
    package = published.checkout_named_by("TORCH_MLU_SOURCE") / "torch_mlu"
    mlu = published.definitions(*(file.read_text() for file in package.glob("mlu/*.py")))
    assert OnStandIn(tmp_path, create_mlu).run(departures_from, mlu) == []
    schemas = (file.read_text() for file in package.parent.glob("codegen/*.yaml"))
    assert any(example_stand_ins.MLU_ADAM in text for text in schemas)
