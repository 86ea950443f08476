"""What a rank's pulse makes of its stack."""

import pytest

from anyzero.checkpoint.auto import run
from anyzero.checkpoint.format import durable
from anyzero.comm.pulse import _is_at_long_work
from anyzero.mesh import coordinator
from anyzero.mesh.activity import Stack
from anyzero.optim import outcome


@pytest.mark.parametrize(
    ("innermost", "is_at_work"), [(durable, True), (coordinator, False), (outcome, False)]
)
def test_a_wait_for_other_ranks_or_for_the_device_is_no_work_on_a_checkpoint(innermost, is_at_work):
    """On a device, every step under `auto_dir` waits for the outcome of the one before."""
    stack = Stack([innermost.__name__, run.__name__, "__main__"], [])
    assert _is_at_long_work(stack) == is_at_work
