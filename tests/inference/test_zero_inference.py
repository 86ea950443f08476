"""Generating from weights that are sharded, in host memory or in files."""

import gc
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_model
from torch.multiprocessing.reductions import StorageWeakRef

import anyzero
from anyzero.checkpoint.export.base_model import Stored
from anyzero.errors import CheckpointError, ConfigError
from anyzero.zero.offload.arrays import FileArray
from anyzero.zero.offload.read_ahead import SLOTS
from tests.inference.support import assert_answers_as, new_model, prompt, warns
from tests.offload.test_failures import cut_short
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

init = partial(anyzero.init_inference, dtype="fp32")
WIDE = {"width": 63, "depth": 8}


def zero(place, folder, budget=0):
    """With no budget, every unit is streamed although the device has room."""
    offload = {"device": place, "nvme_path": str(folder / "swap")}
    sizes = {"stage3_param_persistence_threshold": 200, "generation_gathered_bytes": budget}
    return {"stage": 3, "offload_param": offload, **sizes}


def training_config(place, folder):
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero(place, folder)}


def saved(folder, **sizes):
    save_model(new_model(**sizes), path := folder / f"rank{dist.get_rank()}.safetensors")
    return path


def answers_as_the_plain_model(place, folder):
    """Each rank has its own prompt, and its own number of tokens."""
    rank, config = dist.get_rank(), training_config(place, folder)
    start = partial(init, zero=zero(place, folder))
    with anyzero.zero.Init(config=config):
        built, to_be_loaded = new_model(), new_model(seed=1)
    for model in (
        anyzero.initialize(model=built, config=config)[0].eval(),
        start(new_model(), zero=zero(place, folder, budget=None)).module,
        start(new_model(seed=1), checkpoint=saved(folder), zero=zero(place, folder, budget=22_000)),
        start(new_model(device="meta"), checkpoint=saved(folder)),
        start(to_be_loaded, checkpoint=saved(folder)),
    ):
        assert model.embed.weight.numel() == 0
        assert_answers_as(model, new_model(), seed=rank, count=3 + rank)
    with anyzero.zero.GatheredParameters(model.embed.weight):  # lend until the others are done
        pass


def reads_large_units_straight_into_place(folder):
    large = {"width": 520, "depth": 3}
    engine = init(new_model(**large), zero=zero("nvme", folder))
    assert_answers_as(engine, new_model(**large), count=3)


def casts_before_it_shards(folder):
    with anyzero.zero.Init():
        built = new_model()
    for model in (new_model(device="meta"), built):
        engine = init(model, dtype="bf16", zero=zero("nvme", folder), checkpoint=saved(folder))
        assert_answers_as(engine, new_model().bfloat16())


def is_never_whole(folder):
    accelerator, tensors, read = anyzero.get_accelerator(), [], Stored.read

    def reading(stored, span):
        assert sum(not tensor.expired() for tensor in tensors) <= 1
        tensors.append(StorageWeakRef((values := read(stored, span)).untyped_storage()))
        return values

    model, checkpoint = new_model(device="meta", **WIDE), saved(folder, **WIDE)
    unit = sum(parameter.nbytes for parameter in model.blocks[0].parameters())
    gc.collect()
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    with patch.object(Stored, "read", reading):
        engine = init(model, zero=zero("nvme", folder), checkpoint=checkpoint)
    engine.generate(prompt().to(model.positions.device), 3)
    assert tensors and unit < accelerator.max_memory_allocated() - before < 4 * unit


def reads_once_and_ahead_and_writes_nothing(folder):
    model = new_model(**WIDE)
    model.head.weight = torch.nn.Parameter(model.embed.weight.detach().clone())
    engine, *_ = anyzero.initialize(model=model, config=training_config("nvme", folder))
    tokens, reads, start_read = prompt().to(engine.device), [], FileArray.start_read

    def noting(array, values, start):
        reads.append((array, start, min(len(values), len(array) - start) * array.dtype.itemsize))
        return start_read(array, values, start)

    with (
        patch.object(FileArray, "start_read", noting),
        patch.object(FileArray, "start_write", side_effect=AssertionError),
        # A buffer that happens to start a page is read around the ring, in other pieces.
        patch("anyzero.zero.offload.read_ahead.mmap", PAGESIZE=1 << 62),
        torch.no_grad(),
    ):
        engine(tokens)
        first_token = reads.copy()
        for _ in range(4):
            engine(tokens)
    assert sum(nbytes for *_, nbytes in first_token) == engine.footprint().disk
    assert reads == 5 * first_token + first_token[:SLOTS]  # the sixth token's are under way


def sees_weights_that_change_after_they_were_read_ahead(folder):
    engine, plain = init(new_model(), zero=zero("nvme", folder)), new_model()
    assert_answers_as(engine, plain)
    for model in (engine, plain):
        weight = model.blocks[0].up.weight
        with anyzero.zero.GatheredParameters(weight, modifier_rank=0), torch.no_grad():
            weight.neg_()
    assert_answers_as(engine, plain)


def loads_a_training_runs_checkpoint(folder):
    config = training_config("none", folder) | {"optimizer": {"type": "SGD", "params": {"lr": 1}}}
    model, plain = new_model().eval(), new_model().eval()
    for each in (model, plain):
        each.blocks[0].requires_grad_(False)
    engine, *_ = anyzero.initialize(model=model, config=config | {"gradient_clipping": 0})
    engine.backward(engine(prompt().to(engine.device)).mean())
    engine.step()
    plain(prompt()).mean().backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    engine.save_checkpoint(folder / "run")
    engine.save_checkpoint(folder / "part", exclude_frozen_parameters=True)
    for settings in ({}, {"zero": zero("nvme", folder)}):
        loaded = init(new_model(device="meta"), checkpoint=folder / "run", **settings)
        assert_answers_as(loaded, plain)
    with warns("without its frozen"):
        assert_answers_as(init(new_model(), checkpoint=folder / "part"), plain)
        with pytest.raises(CheckpointError, match=r"(?s)Missing from it: blocks\.0.*frozen"):
            init(new_model(device="meta"), checkpoint=folder / "part")
    with pytest.raises(ConfigError, match=r"belongs to an engine.*dtype=torch\.float32"):
        anyzero.init_inference(model)
    assert_answers_as(init(model), plain)


def every_rank_refuses_and_the_model_can_be_used_again(folder):
    model, checkpoint, settings = new_model(device="meta"), saved(folder), zero("nvme", folder)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises((CheckpointError, ConfigError), match="No such file"):
        init(model, zero=settings, checkpoint=folder / "absent.bin" if is_last else checkpoint)
    with pytest.raises(ConfigError, match="nvme_path"):
        init(model, zero=zero("nvme", checkpoint), checkpoint=checkpoint)
    with (
        patch.object(Stored, "read", side_effect=OSError("bad block")),
        pytest.raises(CheckpointError, match="bad block"),
    ):
        no_buffers = torch.nn.Sequential(torch.nn.Linear(20, 20, device="meta"))
        save_model(
            torch.nn.Sequential(torch.nn.Linear(20, 20)), other := f"{checkpoint}.safetensors"
        )
        init(no_buffers, zero=settings, checkpoint=other)
    assert no_buffers[0].weight.is_meta
    assert_answers_as(init(model, zero=settings, checkpoint=checkpoint), new_model())
    with anyzero.zero.Init():
        built = new_model()
    with pytest.raises(ConfigError, match=r'Pass zero=\{"stage": 3'):
        init(built)


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 2), ("gloo", 1), ("sim", 2)])
def test_sharded_weights(subtests, tmp_path, setup, ranks):
    places = {"shm": ["none", "nvme"], "gloo": ["nvme"], "sim": ["cpu", "nvme"]}[setup]
    scenarios = {place: partial(answers_as_the_plain_model, place, tmp_path) for place in places}
    functions = [
        casts_before_it_shards,
        reads_large_units_straight_into_place,
        reads_once_and_ahead_and_writes_nothing,
        sees_weights_that_change_after_they_were_read_ahead,
        loads_a_training_runs_checkpoint,
        every_rank_refuses_and_the_model_can_be_used_again,
    ]
    if setup == "sim":  # which counts its memory exactly
        functions.append(is_never_whole)
    scenarios |= {function.__name__: partial(function, tmp_path) for function in functions}
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, timeout=60)


def generate_as_the_disk_fails(folder):
    engine = init(new_model(**WIDE), zero=zero("nvme", folder))
    engine.generate(prompt())
    cut_short(folder / "swap")
    for _ in range(2):
        with pytest.raises(OSError, match="Short read"):
            engine.generate(prompt())


def test_a_read_that_fails_is_raised_each_time(tmp_path):
    run_on("shm", 1, generate_as_the_disk_fails, tmp_path)
