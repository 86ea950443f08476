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
    ],
)
def test_an_incomplete_environment_is_explained(env, expected):
    assert expected in run_alone(refusal, env=env)
