"""Find the programs that building kernels needs."""

import shutil
import sysconfig


def find_tool(name: str) -> str | None:
    """On the PATH, or where pip puts programs, since an environment need not be activated."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
