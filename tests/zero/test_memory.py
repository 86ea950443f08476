"""It really shards. Bytes are counted from the process's live storages, not by the engine."""

import gc

import pytest
import torch
from torch import nn

from anyzero_cpu.mapping import Mapping
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, run_steps
from tests.support.ranks import TRANSPORTS, run_ranks, wait_for_gloo

DEPTH = 24


def deep_model():
    return LanguageModel(width=63, depth=DEPTH)


RECIPE = Recipe(model=deep_model, optimizer=adamw, bf16=True)


def live_bytes():
    wait_for_gloo()
    gc.collect()
    objects = gc.get_objects()
    tensors = (item for item in objects if issubclass(type(item), torch.Tensor))
    with torch._C.DisableTorchFunctionSubclass():  # looking at a placeholder may gather it
        storages = [tensor.untyped_storage() for tensor in tensors]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    # The second mapping of shared weights has no pages of its own, until it is written to.
    for mapping in (item for item in objects if type(item) is Mapping):
        if not mapping.has_private_writes():
            sizes.pop(mapping.whole().data_ptr(), None)
    return sum(sizes.values())


def count_each_stage():
    gc.freeze()  # leaves what the imports made out of every count
    counts = {}
    for stage in range(4):
        engine = RECIPE.new_engine(stage)
        run_steps(engine, [0])
        engine.backward(engine(tokens_for(1, 0, 0)))
        counts[stage] = live_bytes(), engine.footprint()
        if stage % 2:  # forgetting an engine frees it too
            engine.destroy()
        del engine
    return counts, live_bytes()


@pytest.mark.parametrize("ranks", [2, 3])
def test_bytes_per_rank_follow_the_zero_paper(ranks):
    psi = sum(parameter.numel() for parameter in deep_model().parameters())
    formulas = [16 * psi, 4 * psi + 12 * psi / ranks, 2 * psi + 14 * psi / ranks, 16 * psi / ranks]
    for counts, left_at_the_end in run_ranks(ranks, count_each_stage):
        for stage, (counted, reported) in counts.items():
            assert counted == pytest.approx(formulas[stage], rel=0.05)
            assert reported.model_state == pytest.approx(counted, rel=0.01)
            assert reported.gathered == 0
            assert reported.scratch <= 4 * 2 * psi / DEPTH
        assert left_at_the_end == 0


def watch_gathered_bytes(recipe):
    """For each step, the most gathered bytes, and the most that parameters showed, at any time."""
    engine = recipe.new_engine(3)
    samples = []

    def sample(*_):
        shown = sum(p.nbytes for p in engine.parameters() if type(p) is nn.Parameter)
        samples.append((engine.footprint().gathered, shown))

    def sample_now_and_in_backward(module, inputs, output):
        sample()
        if output.requires_grad:
            output.register_hook(sample)

    for module in engine.module.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.register_forward_pre_hook(sample)
            module.register_forward_hook(sample_now_and_in_backward)
    peaks = []
    for step in range(3):
        run_steps(engine, [step])
        peaks.append(tuple(map(max, zip(*samples, strict=True))))
        samples.clear()
    assert all(parameter.numel() == 0 for parameter in engine.parameters())
    return peaks


def block_and_root_bytes(model, size):
    block = sum(parameter.numel() for parameter in model.blocks[0].parameters())
    root = sum(parameter.numel() for parameter in model.parameters()) - len(model.blocks) * block
    return size * block, size * root


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_stage_3_gathers_at_most_the_root_and_three_blocks(transport):
    block, root = block_and_root_bytes(deep_model(), size=2)
    for peaks in run_ranks(2, watch_gathered_bytes, RECIPE, env=TRANSPORTS[transport]):
        for gathered, shown in peaks:
            assert block <= shown <= gathered <= root + 3 * block
        if transport == "gloo":  # from the second step on, the next block is prefetched
            assert peaks[-1][0] >= 2 * block
