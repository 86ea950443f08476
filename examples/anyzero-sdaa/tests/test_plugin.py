import subprocess
import sys

MODULE = "anyzero_sdaa.plugin"


def test_describing_the_backend_imports_no_torch() -> None:
    program = f"import sys, {MODULE} as plugin; plugin.anyzero_backend(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "torch" not in imported
