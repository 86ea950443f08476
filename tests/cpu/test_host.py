import pytest
import torch

from anyzero_cpu import host
from anyzero_cpu.storage import RecyclingPool


@pytest.mark.parametrize(
    ("limit", "local_ranks", "threads"),
    [("max 100000", 4, 4), ("550000 100000", 2, 3), ("100000 100000", 8, 1)],
)
def test_a_rank_gets_its_share_of_the_containers_cores(
    monkeypatch, tmp_path, limit, local_ranks, threads
):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    assert host.threads_per_rank() == threads


def test_memory_is_what_the_container_allows(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\nshmem 1000\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert (host.total_memory(), host.available_memory()) == (1_000_000, 699_000)


def test_the_pool_reuses_memory_without_hoarding_it():
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch cannot move memory between storages")
    pool, addresses = RecyclingPool(), []
    for mebibytes in (2, 3, 1, 3, 2):
        storage = torch.UntypedStorage(0)
        pool.allocate(storage, mebibytes << 20)
        assert storage.nbytes() >= mebibytes << 20
        addresses.append(storage.data_ptr())
        pool.free(storage)
        assert storage.nbytes() == 0
    assert len(set(addresses[1:])) == 1
    assert pool.cached_bytes() == 3 << 20
