"""The CUDA backend's own source, compiled for the host, where the simulator keeps its memory."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sysconfig
from importlib import import_module
from pathlib import Path

from tests.support.environments import REPOSITORY

SOURCES = REPOSITORY / "backends/cuda/csrc"
RUNTIME = Path(__file__).with_name("cuda_on_host")
MODULE = "_native" + sysconfig.get_config_var("EXT_SUFFIX")
VARIABLE = "STAND_IN_KERNELS"

# A misaligned vector stops a GPU, so it must stop the host too.
_STRICT = [
    "-O1",
    "-Wno-psabi",
    "-fno-strict-aliasing",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]


def build(cache):
    """The module, which is compiled once for each state of its sources."""
    import pybind11

    files = sorted(file for top in (SOURCES, RUNTIME) for file in top.rglob("*") if file.is_file())
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in [*files, Path(__file__)]))
    module = cache.mkdir("cuda-on-host") / f"{digest.hexdigest()[:16]}{MODULE}"
    if not module.exists():
        kernels, linked = (module.with_suffix(f".{os.getpid()}{end}") for end in (".o", ".so"))
        compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-fPIC"]
        source = ["-I", RUNTIME, "-x", "c++", "-c", SOURCES / "kernels.cu"]
        subprocess.run([*compiler, *_STRICT, *source, "-o", kernels], check=True)
        includes = ["-I", pybind11.get_include(), "-I", sysconfig.get_path("include")]
        inputs = [SOURCES / "shared/bindings.cpp", kernels]
        subprocess.run([*compiler, "-shared", *includes, *inputs, "-o", linked], check=True)
        kernels.unlink()
        linked.replace(module)
    return module


def as_installed(module, folder, compiler_version):
    """The environment in which a stand-in's backend finds the module, as that compiler's work."""
    folder.mkdir()
    shutil.copy(module, folder / MODULE)
    (folder / "compiler-version.txt").write_text(compiler_version)
    return {VARIABLE: str(folder)}


def use_only_given_kernels(package):
    """Whatever kernels are really installed are hidden."""
    package = import_module(package)
    package.__path__ = [str(Path(package.__file__).parent), *filter(None, [os.getenv(VARIABLE)])]


def runtime_variable(kind, name):
    return kind.in_dll(ctypes.CDLL(str(Path(os.environ[VARIABLE], MODULE))), name)
