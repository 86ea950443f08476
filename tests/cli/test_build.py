import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from anyzero.errors import BuildError
from anyzero.ops import CMakeBuild
from tests.cli.commands import invoke
from tests.plugins.fakes import call_within
from tests.support.ranks import run_ranks

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(tiny LANGUAGES CXX)
add_library(tiny MODULE tiny.cpp)
install(TARGETS tiny LIBRARY DESTINATION .)
"""
# Its one step runs gate.sh, with which a test holds a build half-way.
GATED_PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(gated LANGUAGES NONE)
add_custom_target(slow ALL sh gate.sh WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}")
install(FILES kernel.so DESTINATION .)
"""


@pytest.fixture
def project(tmp_path):
    build = CMakeBuild(tmp_path / "my sources", tmp_path / "a package")
    build.source_dir.mkdir()
    build.package_dir.mkdir()
    (build.source_dir / "CMakeLists.txt").write_text(PROJECT)
    (build.source_dir / "tiny.cpp").write_text('extern "C" int answer() { return 42; }')
    return build


def add_backend(site, project, name="acme", **options):
    members = f"""
    def build_extension(self):
        from pathlib import Path
        from anyzero.ops import CMakeBuild
        return CMakeBuild(Path({str(project.source_dir)!r}), Path({str(project.package_dir)!r}))
    """
    site.add_plugin(name, members=members, **options)


def build(*arguments):
    result = invoke("build", *arguments)
    return result.exit_code, result.output


def build_in_own_group(name):
    os.setsid()
    return build(name)


def test_a_backend_builds_with_progress_even_without_its_device(site, project):
    add_backend(site, project, probe="return 0")
    status, output = site.run(build, " Acme")
    assert status == 0, output
    assert output.index("Configuring") < output.index("Building CXX") < output.index("Installed")
    assert ctypes.CDLL(str(project.package_dir / "libtiny.so")).answer() == 42


def test_a_failure_shows_the_compilers_message_and_keeps_the_old_kernels(site, project):
    add_backend(site, project)
    (project.source_dir / "tiny.cpp").write_text('#error "[/red] is not supported"')
    (project.package_dir / "libtiny.so").write_text("old")
    status, output = site.run(build, "acme")
    assert status == 1 and "tiny.cpp:1" in output and "[/red] is not supported" in output
    assert [file.read_text() for file in project.package_dir.iterdir()] == ["old"]


def build_all_but_the_real_ones():
    from anyzero.hal.plugins import discovery

    for origin in discovery.declared_origins():
        if origin.version != "1.2":
            discovery.give_up_on(origin, "tests do not rebuild what is installed")
    return build()


def test_with_no_name_every_backend_with_a_device_is_tried(site, project):
    (project.source_dir / "CMakeLists.txt").unlink()
    add_backend(site, project)
    add_backend(site, project, "idle", probe="return 0")
    site.add_plugin("plain")
    status, output = site.run(build_all_but_the_real_ones)
    assert status == 1 and output.count("has no CMakeLists.txt. Reinstall") == 1
    assert "idle: left out" in output and "plain: it has no kernels" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [("nope", "no such backend"), ("bad", "no driver"), ("shut", "could not be opened: OSError")],
)
def test_a_backend_that_cannot_be_had_is_an_error(site, name, message):
    site.add_plugin("bad", probe="raise OSError('no driver')")
    site.add_plugin("shut", members="raise OSError")
    status, output = site.run(build, name)
    assert status == 1 and message in output


def test_without_cmake_the_error_says_how_to_get_it(project, monkeypatch):
    monkeypatch.setattr("anyzero.hal.ops.cmake.find_tool", lambda name: None)
    with pytest.raises(BuildError, match="pip install cmake"):
        project.build()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_after_a_killed_build_two_at_once_both_finish(site, project, tmp_path):
    sources = project.source_dir
    (sources / "CMakeLists.txt").write_text(GATED_PROJECT)
    (sources / "gate.sh").write_text("touch started.$$; while [ -e gate ]; do sleep 0.05; done")
    (sources / "kernel.so").write_text("whole")
    (sources / "gate").touch()
    add_backend(site, project)
    job = (call_within, site.folder, build_in_own_group, "acme")
    options = {"env": {"TMPDIR": str(tmp_path)}, "process_group": False}

    with ThreadPoolExecutor() as pool:
        try:
            doomed = pool.submit(run_ranks, 1, *job, may_die=[0], **options)
            wait_until(lambda: any(sources.glob("started.*")))
            (marker,) = sources.glob("started.*")
            os.killpg(os.getpgid(int(marker.suffix[1:])), signal.SIGKILL)
            assert doomed.result() == [None]
            assert not any(project.package_dir.iterdir())
            pair = pool.submit(run_ranks, 2, *job, **options)
            wait_until(lambda: len(list(sources.glob("started.*"))) == 3)  # both are mid-build
        finally:
            (sources / "gate").unlink()
        assert [status for status, _ in pair.result()] == [0, 0]
    assert {file.name: file.read_text() for file in project.package_dir.iterdir()} == {
        "kernel.so": "whole"
    }
