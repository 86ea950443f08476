"""Folders that will not do, disks that fail, and memory that cannot be pinned."""

import copy
import os
import resource
import shutil
import signal
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import CommunicationError, ConfigError, DamagedStateError
from tests.offload.support import Offloading, tiers, use_small_chunks
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import adamw, assert_matches_reference, run_steps, train_each, weights_of
from tests.support.setups import run_on


def refusal(offload):
    model = LanguageModel()
    with pytest.raises(ConfigError) as caught:
        config = Offloading(offload=offload).config(3)
        anyzero.initialize(model=model, optimizer=adamw(model), config=config)
    assert model.embed.weight.numel()
    return str(caught.value)


def start_with_bad_folders(folder):
    (folder / "a file").touch()
    messages = [
        refusal({"offload_optimizer": {"device": "nvme"}}),
        refusal(tiers("nvme", "none", folder / "a file" / "swap" if dist.get_rank() else folder)),
        refusal(tiers("none", "nvme", "/proc")),  # which even root cannot write to
        refusal(tiers("nvme", "none", folder / ("x" * 300))),  # which cannot even be looked for
    ]
    usage = shutil.disk_usage(folder)
    shutil.disk_usage = lambda path: usage._replace(free=1000)
    return [*messages, refusal(tiers("nvme", "nvme", folder))]


def test_a_folder_that_will_not_do_is_refused_on_every_rank(tmp_path):
    state_bytes = 16 * sum(parameter.numel() for parameter in LanguageModel().parameters())
    for missing, not_a_folder, read_only, too_long, small in run_on(
        "shm", 2, start_with_bad_folders, tmp_path
    ):
        assert "nvme_path" in missing
        assert "offload_optimizer.nvme_path" in not_a_folder
        assert "cannot be written to" in not_a_folder
        assert "cannot be written to" in read_only
        assert "bytes, and 0 are free" in read_only
        assert "cannot be written to (File name too long)" in too_long
        assert "is too small" in small
        assert "1,000 are free" in small
        needed = int(small.split("need ")[1].split()[0].replace(",", ""))
        assert needed == pytest.approx(state_bytes, rel=0.1)


def swap_descriptors(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if str(link.readlink()).startswith(f"{folder}/")]


def cut_short(folder):
    """Return what undoes it."""
    sizes = {link: link.stat().st_size for link in swap_descriptors(folder)}
    for link, size in sizes.items():
        os.truncate(link, size // 2)
    return lambda: [os.truncate(link, size) for link, size in sizes.items()]


def refuse_writes(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = swap_descriptors(folder)[0].stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size * 3 // 4, limits[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def train_through_a_failure(folder, break_disk):
    use_small_chunks()
    swap, saved = folder / "swap", folder / "saved"
    engine = Offloading(optimizer=adamw, offload=tiers("nvme", "none", swap)).new_engine(2)
    norms = run_steps(engine, [0])
    engine.save_checkpoint(saved)
    engine.backward(engine(tokens_for(1, 0, dist.get_rank())))
    mend = break_disk(swap) if dist.get_rank() == 1 else list
    with pytest.raises(DamagedStateError) as caught:
        engine.step()
    mend()
    for refused in (
        lambda: run_steps(engine, [1]),
        engine.step,
        lambda: engine.save_checkpoint(saved),
    ):
        with pytest.raises(DamagedStateError, match="load a checkpoint"):
            refused()
    engine.load_checkpoint(saved)
    norms += run_steps(engine, [1, 2])
    return str(caught.value), [(weights_of(engine), norms)]


@pytest.mark.parametrize(
    ("break_disk", "cause"), [(cut_short, "Short read"), (refuse_writes, "File too large")]
)
def test_after_a_disk_fails_in_a_step_only_a_checkpoint_helps(break_disk, cause, tmp_path):
    messages, results = zip(
        *run_on("shm", 2, train_through_a_failure, tmp_path, break_disk), strict=True
    )
    for message in messages:
        assert "rank 1" in message
        assert cause in message
    assert_matches_reference(Offloading(optimizer=adamw), results)


def train_as_a_job_of_its_own(folder):
    """Each rank is a job. They take their steps in turn, and then the second is killed."""
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    recipe = Offloading(optimizer=adamw, offload=tiers("nvme", "nvme", folder))
    model = recipe.new_model(seed=dist.get_rank())
    engine, *_ = anyzero.initialize(
        model=model, optimizer=adamw(model), config=recipe.config(3), process_group=alone
    )
    norms = []
    for step in range(recipe.steps):
        norms += run_steps(engine, [step])
        dist.barrier()
    assert swap_descriptors(folder)
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    return [(weights_of(engine), norms)]


def test_jobs_share_a_folder_and_a_killed_one_leaves_nothing(tmp_path):
    (tmp_path / "theirs").write_text("untouched")
    first, _ = run_on("shm", 2, train_as_a_job_of_its_own, tmp_path, may_die=[1])
    assert_matches_reference(Offloading(optimizer=adamw), [first])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["untouched"]


def train_with_no_pinned_memory(folder):
    def refuse(shape, dtype):
        raise RuntimeError("the limit on locked memory was reached")

    anyzero.get_accelerator().allocate_pinned = refuse
    tiny_buffers = tiers("nvme", "cpu", folder, buffer_count=0, buffer_size=1)
    recipe = Offloading(offload=tiny_buffers, extra_config={"aio": {"block_size": 1}})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = train_each(recipe, [3])
    assert (
        len([warning for warning in caught if "could not be pinned" in str(warning.message)]) == 1
    )
    return results


def test_training_goes_on_unpinned_and_with_tiny_buffer_settings(tmp_path):
    assert_matches_reference(Offloading(), run_on("sim", 1, train_with_no_pinned_memory, tmp_path))


def lend_from_a_broken_file(folder):
    model = LanguageModel()
    config = Offloading(offload=tiers("none", "nvme", folder)).config(3)
    engine, *_ = anyzero.initialize(model=model, config=config)
    if dist.get_rank() == 1:
        cut_short(folder)
    with pytest.raises((CommunicationError, OSError), match="Short read"):
        if dist.get_rank() == 0:
            engine(tokens_for(0, 0, 0))
        engine.reload_states()


def test_an_engine_that_never_steps_still_reports_a_failed_read(tmp_path):
    run_on("shm", 2, lend_from_a_broken_file, tmp_path)


@contextmanager
def files_of_at_most(nbytes):
    """The disk then looks roomy and is not, as when it fills just after the look."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def start_as_the_disk_fills(folder):
    def start(swap):
        config = Offloading(offload=tiers("nvme", "nvme", swap)).config(3)
        return anyzero.initialize(model=model, optimizer=adamw(model), config=config)[0]

    trial = Offloading(optimizer=adamw, offload=tiers("nvme", "nvme", folder / "trial"))
    run_steps(engine := trial.new_engine(3), [0])
    sizes = {link.stat().st_size for link in swap_descriptors(folder / "trial")}
    model = trial.new_model(seed=dist.get_rank())
    before = copy.deepcopy(model.state_dict())
    for size, key in zip(sorted(sizes), ["offload_param", "offload_optimizer"], strict=True):
        with (
            files_of_at_most(size - 1) if dist.get_rank() else nullcontext(),
            pytest.raises(ConfigError, match=f"{key}.nvme_path .* need [0-9,]+ bytes") as caught,
        ):
            start(folder / "swap")
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert caught.traceback and not swap_descriptors(folder / "swap")
    with files_of_at_most(max(sizes)):
        norms = run_steps(engine := start(folder / "swap"), range(3))
    return [(weights_of(engine), norms)]


def test_a_disk_that_fills_after_the_check_leaves_the_model_whole(tmp_path):
    results = run_on("shm", 2, start_as_the_disk_fills, tmp_path)
    assert_matches_reference(Offloading(optimizer=adamw), results)


def build_as_the_disk_fills(folder):
    config = Offloading(offload=tiers("none", "nvme", folder)).config(3)
    with (
        files_of_at_most(8192),
        pytest.raises(ConfigError, match=r"offload_param\.nvme_path .* need more bytes"),
        anyzero.zero.Init(config=config),
    ):
        LanguageModel()


def test_a_disk_that_fills_under_zero_init_is_named(tmp_path):
    run_on("shm", 1, build_as_the_disk_fills, tmp_path)
