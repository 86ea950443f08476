"""`init_distributed` under the variables that `srun` and `mpirun` set."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anyzero
from anyzero import comm
from anyzero.comm import process_group, schedulers
from anyzero.errors import ConfigError
from tests.support.ports import free_port
from tests.support.ranks import run_alone
from tests.vendors.hpu_stand_in import guess_addresses_as_the_import_does

TORCHS = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
SLURM = "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE".split()
HYDRA = "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS".split()
CRAY = "PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE".split()
OPEN_MPI, MVAPICH = (
    [f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    for prefix in ("OMPI", "MV2")
)


def variables(names, *values):
    return dict(zip(names, map(str, values), strict=True))


def adopted(env):
    with mock.patch.dict(os.environ, env, clear=True):
        schedulers.adopt_scheduler_environment(needs_master=True)
        return [os.environ.get(name) for name in TORCHS]


def join_and_count(port):
    anyzero.init_distributed(distributed_port=port)
    comm.all_reduce(count := torch.ones(1))
    return count.item(), [os.environ.get(name) for name in TORCHS]


@pytest.mark.parametrize("names", [SLURM, HYDRA, OPEN_MPI, MVAPICH], ids=lambda names: names[0])
def test_two_tasks_form_a_group(names):
    port = free_port()

    def task(rank):
        return run_alone(join_and_count, port, env=variables(names, rank, 2, rank, 2))

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(task, range(2)))
    assert results == [(2, [rank, "2", rank, "2", "127.0.0.1"]) for rank in "01"]


def test_plain_python_gets_the_variables_too():
    assert run_alone(join_and_count, 0) == (1, ["0", "1", "0", None, None])


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],big1", "gpu07"), ("a,b[1-3]", "a"), ("r[1-2]-n[03,5]", "r1-n03")],
)
def test_slurm_names_the_master_and_this_nodes_share(nodes, first):
    env = variables(SLURM, 13, 14, 1, "4(x3),2") | {"SLURM_NODEID": "3"}
    assert adopted(env | {"SLURM_STEP_NODELIST": nodes}) == ["13", "14", "1", "2", first]


def test_the_innermost_launcher_wins():
    slurm, mpi = variables(SLURM, 0, 1, 0, 1), variables(OPEN_MPI, 1, 2, 1, 2)
    assert adopted(slurm | mpi)[:2] == ["1", "2"]
    assert adopted(slurm | mpi | {"RANK": "5", "WORLD_SIZE": "8"})[:2] == ["5", "8"]
    assert adopted(variables(SLURM, 0, 2, 0, 1) | variables(OPEN_MPI, 0, 1, 0, 1))[:2] == ["0", "1"]
    batch_script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
    assert adopted(batch_script) == [None] * 5


def test_mpi_on_several_hosts_needs_an_address_or_mpi4py():
    env = variables(OPEN_MPI, 3, 4, 1, 2)
    assert adopted(env | {"MASTER_ADDR": "given"})[-1] == "given"
    with (
        mock.patch.object(schedulers, "find_spec", return_value=None),
        pytest.raises(ConfigError, match="mpirun -x MASTER_ADDR"),
    ):
        adopted(env)
    stand_in = SimpleNamespace(COMM_WORLD=SimpleNamespace(bcast=lambda mine, root: f"host{root}"))
    with (
        mock.patch.object(schedulers, "find_spec"),
        mock.patch.dict(sys.modules, {"mpi4py.MPI": stand_in}),
    ):
        assert adopted(env)[-1] == "host0"


@pytest.mark.parametrize(("visible", "device"), [(1, 0), (4, 2)])
def test_a_task_that_slurm_gave_one_device_uses_it(visible, device):
    accelerator = mock.Mock(device_count=lambda: visible, ranks_can_share_device=lambda: False)
    env = variables(SLURM, 2, 4, 2, 4) | {"SLURM_GPUS_PER_TASK": "1"}
    with mock.patch.dict(os.environ, env, clear=True):
        schedulers.adopt_scheduler_environment(needs_master=True)
        process_group._select_device(accelerator)
    accelerator.set_device.assert_called_once_with(device)


def test_crays_variables_are_read_but_not_in_place_of_slurms():
    cray = variables(CRAY, 1, 2, 1, 2)
    assert adopted(cray) == ["1", "2", "1", "2", "127.0.0.1"]
    assert adopted(cray | variables(SLURM, 0, 1, 0, 1)) == adopted(cray)
    slurm = variables(SLURM, 1, 2, 0, "1(x2)") | {"SLURM_STEP_NODELIST": "a,b"}
    assert adopted(slurm | variables(CRAY, 1, 2, 0, 1))[-1] == "a"


def mpi_of(rank, hosts):
    world = SimpleNamespace(
        Get_rank=lambda: rank,
        Get_size=lambda: len(hosts),
        allgather=lambda mine: hosts,
        bcast=lambda mine, root: hosts[root],
    )
    return mock.patch.dict(sys.modules, {"mpi4py.MPI": SimpleNamespace(COMM_WORLD=world)})


def test_mpi_is_asked_what_its_launcher_does_not_say():
    env = {"PMIX_RANK": "3", "PALS_RANKID": "3", "PALS_LOCAL_SIZE": "2"}
    with mock.patch.object(schedulers, "find_spec"):
        with mpi_of(3, ["a", "b", "a", "b"]):
            assert adopted(env) == ["3", "4", "1", "2", "a"]
        with mpi_of(0, ["b"]):  # built for another MPI
            assert adopted(env) == [None] * 5


def test_rank_zero_asks_mpi_although_it_is_alone_on_its_host():
    env = {"PMIX_RANK": "0", "PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"}
    with mock.patch.object(schedulers, "find_spec"):
        with mpi_of(0, ["a", "b"]):
            assert adopted(env) == ["0", "2", "0", "1", "a"]
        with mock.patch.dict(sys.modules, {"mpi4py.MPI": None}):  # it cannot be imported
            assert adopted(env) == [None] * 5


def start_alone(env):
    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.object(schedulers, "find_spec", return_value=None),
    ):
        schedulers.adopt_scheduler_environment(needs_master=True)
        schedulers.refuse_ranks_that_would_train_apart()


@pytest.mark.parametrize(
    "env",
    [
        {"PMIX_RANK": "1"},
        {"PMIX_RANK": "0", "PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"},
        {"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"},
        {"ACME_RANK": "0", "ACME_WORLD_SIZE": "2"},
        {"PMIX_RANK": "1"} | variables(SLURM, 0, 1, 0, 1),
    ],
    ids=" ".join,
)
def test_ranks_of_an_unknown_launcher_do_not_train_alone(env):
    with pytest.raises(ConfigError, match=r"one of several ranks.*RANK=0 and WORLD_SIZE=1"):
        start_alone(env)
    start_alone(env | {"RANK": "0", "WORLD_SIZE": "1"})


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_NPROCS": "8", "SLURM_LOCALID": "0"},
        {"SLURM_ARRAY_TASK_ID": "5", "SLURM_ARRAY_TASK_COUNT": "9"},
        {"PMIX_RANK": "0", "PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"},
        {"LORA_RANK": "8", "BATCH_SIZE": "32", "LOCAL_RANK": "1"},
    ],
    ids=" ".join,
)
def test_a_job_of_one_process_is_not_taken_for_a_rank(env):
    start_alone(env)


@pytest.mark.parametrize("names", [SLURM, OPEN_MPI], ids=lambda names: names[0])
def test_the_addresses_that_gaudis_bridge_guesses_are_not_believed(names):
    env = variables(names, 3, 4, 1, 2) | {"SLURM_STEP_NODELIST": "g[01-02]"}
    with mock.patch.dict(os.environ, env, clear=True):
        guess_addresses_as_the_import_does()
        env = dict(os.environ)
    with mock.patch.object(schedulers, "find_spec"), mpi_of(3, ["g01", "g01", "g02", "g02"]):
        assert adopted(env) == ["3", "4", "1", "2", "g01"]
