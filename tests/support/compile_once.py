"""A compiler launcher for CMake that reuses object files: `compile_once.py CACHE c++ ARGUMENTS`.

pip builds each copy of the kernels in new temporary folders, whose names defeat ccache. So the key
is the preprocessed source without its file names, the compiler, and the options that are not paths.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

TAKE_A_PATH = {"-o", "-c", "-MF", "-MT", "-isystem"}


def key_of(command):
    """None if the source can't be preprocessed, which the compiler will then explain."""
    at = command.index("-o")
    preprocess = [*command[:at], *command[at + 2 :], "-E", "-P", '-D__FILE__=""']
    source = subprocess.run(preprocess, capture_output=True)  # it writes the dependency file too
    if source.returncode:
        return None
    options = [
        word
        for before, word in pairwise(command)
        if before not in TAKE_A_PATH and not word.startswith("-I")
    ]
    compiler = Path(command[0]).resolve()  # it has several names
    recipe = repr([compiler, compiler.stat().st_mtime, options])
    return hashlib.sha256(recipe.encode() + source.stdout).hexdigest()


def main(cache, *command):
    if not (key := key_of(command)):
        return subprocess.call(command)
    kept, output = Path(cache, f"{key}.o"), command[command.index("-o") + 1]
    with kept.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so that two builds at once compile it once
        if kept.exists():
            shutil.copyfile(kept, output)
            return 0
        if status := subprocess.call(command):
            return status
        Path(shutil.copyfile(output, kept.with_suffix(".part"))).replace(kept)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
