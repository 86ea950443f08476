"""More local ranks than devices."""

import pytest

import anyzero
from anyzero.errors import AcceleratorError
from tests.support.parity import Recipe, assert_matches_reference, train_each
from tests.support.ranks import run_ranks

CROWDED = {"DS_ACCELERATOR": "sim", "LOCAL_WORLD_SIZE": "2"}


def leave_one_device():
    anyzero.get_accelerator().device_count = lambda: 1


def start():
    leave_one_device()
    with pytest.raises(AcceleratorError, match=r"2 ranks.* 1 sim .*ANYZERO_SHARE_DEVICES=1"):
        anyzero.init_distributed()


def test_every_rank_refuses():
    run_ranks(2, start, env=CROWDED)


def train_on_one_device():
    leave_one_device()
    results = train_each(Recipe(), [3])
    accelerator = anyzero.get_accelerator()
    assert (accelerator.current_device(), accelerator.take_faults()) == (0, [])
    return results


def test_they_share_a_device_when_asked_to():
    results = run_ranks(2, train_on_one_device, env=CROWDED | {"ANYZERO_SHARE_DEVICES": "1"})
    assert_matches_reference(Recipe(), results)
