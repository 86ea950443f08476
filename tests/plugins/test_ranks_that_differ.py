import os

import pytest

from anyzero.errors import AnyzeroError
from tests.plugins.fakes import call_within, train_a_step
from tests.support.ports import free_port
from tests.support.ranks import run_ranks


def train_with_one_of(names):
    os.environ["DS_ACCELERATOR"] = names[int(os.environ["RANK"])]
    return train_a_step()


def claim_a_rank_and_train(names, folder):
    for rank in range(len(names)):
        try:
            (folder / f"rank{rank}").touch(exist_ok=False)
        except FileExistsError:
            continue
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(len(names)))
        return train_with_one_of(names)
    raise AssertionError("there are more processes than ranks")


def run_without_a_group(site, names):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = (call_within, site.folder, claim_a_rank_and_train, names, site.folder)
    return run_ranks(len(names), *job, env=env, process_group=False, timeout=30)


def assert_all_name_both(errors):
    for error in errors:
        assert isinstance(error, AnyzeroError)
        assert "cpu" in str(error) and "acme" in str(error)


@pytest.mark.parametrize("names", [["cpu", "acme"], ["acme", "acme", "cpu"]])
def test_ranks_in_an_adopted_group_get_an_error_naming_both(site, names):
    site.add_plugin("acme")
    job = (call_within, site.folder, train_with_one_of, names)
    assert_all_name_both(run_ranks(len(names), *job, timeout=30))


@pytest.mark.parametrize("names", [["cpu", "acme"], ["acme", "cpu", "cpu"]])
def test_ranks_whose_libraries_could_never_meet_get_the_error_too(site, names):
    site.add_plugin("acme", members="def communication_backend_name(self): return 'acmeccl'")
    assert_all_name_both(run_without_a_group(site, names))


def test_ranks_that_agree_train(site):
    site.add_plugin("acme")
    assert run_without_a_group(site, ["acme", " ACME"]) == ["anyzero_acme"] * 2
