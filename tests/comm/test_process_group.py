from datetime import timedelta

import pytest
import torch.distributed as dist

import anyzero
from anyzero.errors import ConfigError
from tests.support.parity import Recipe, assert_matches_reference, train_each
from tests.support.ranks import run_alone


def train_with_no_launcher():
    assert not dist.is_initialized()
    anyzero.init_distributed()
    return train_each(Recipe(), [3])


def test_plain_python_is_one_rank():
    assert_matches_reference(Recipe(), [run_alone(train_with_no_launcher)])


def refusal(**arguments):
    with pytest.raises(ConfigError) as caught:
        anyzero.init_distributed(**arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": None}, "MASTER_ADDR"),
        ({"WORLD_SIZE": "2"}, "RANK must be set"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "one of several ranks"),
        ({"ACME_RANK": "1", "ACME_SIZE": "2"}, "ACME_SIZE=2 says"),
    ],
)
def test_an_incomplete_environment_is_explained(env, expected):
    assert expected in run_alone(refusal, env=env)


def timeout_after_adopting(groups, given):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=groups)
    anyzero.init_distributed(timeout=given)
    anyzero.init_distributed()
    return anyzero.comm.collective_timeout()


@pytest.mark.parametrize(("groups", "given", "minutes"), [(240, 0, 240), (10, 0, 30), (240, 5, 5)])
def test_an_adopted_groups_longer_timeout_counts_unless_another_is_given(groups, given, minutes):
    found = run_alone(timeout_after_adopting, timedelta(minutes=groups), timedelta(minutes=given))
    assert found == timedelta(minutes=minutes)
