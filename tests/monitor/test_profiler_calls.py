"""`FlopsProfiler` and `get_model_profile`, against counts worked out by hand."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from anyzero.profiling.flops_profiler import FlopsProfiler, get_model_profile, params_to_string
from tests.monitor.test_flops import BLOCK, DEPTH, FORWARD, WIDTH, AttentionBlock, number_after
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, run_steps
from tests.support.ranks import run_ranks


def test_a_convolution_and_a_linear_layer(capsys):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 10))
    model[3].eval()
    convolution, linear = 4 * (8 * 6 * 6) * (3 * 3 * 3), 4 * 288 * 10
    macs, parameters = convolution + linear, 224 + 16 + 2890
    profile = partial(get_model_profile, model, (4, 3, 8, 8))
    assert profile(as_string=False) == (2 * macs, macs, parameters)
    assert number_after(r"Sequential.3 +[\d,]+", capsys.readouterr().out) == 2 * linear
    assert profile(print_profile=False) == ("85.25 K", "42.62 KMACs", "3.13 K")
    assert profile(as_string=False, ignore_modules=[nn.Conv2d])[1] == linear
    assert params_to_string(7e9) == "7 B"
    assert [module.training for module in model] == [True, True, True, False]
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers(kind, gates):
    layer, for_a_token = kind(5, 7, bidirectional=True), 2 * gates * 7 * (5 + 7)
    packed = pack_sequence([torch.ones(4, 5), torch.ones(2, 5)])
    for given in torch.ones(3, 2, 5), packed:
        assert get_model_profile(layer, args=[given], as_string=False)[1] == 6 * for_a_token


class Repeating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return checkpoint(self.layer, x, use_reentrant=False)

    def generate(self, x, times):
        return [self.layer(x) for _ in range(times)]


def test_only_the_models_forward_counts(tmp_path):
    model, x = Repeating(), torch.ones(1, 4, requires_grad=True)
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    (model(x) @ torch.ones(4, 9)).sum().backward()
    profiler.stop_profile()
    model(x)
    assert profiler.get_total_macs() == 16 and profiler.get_total_duration() > 0
    file = tmp_path / "new" / "profile.txt"
    get_model_profile(model, args=[x], kwargs={"times": 3}, mode="generate", output_file=file)
    assert number_after("forward", file.read_text()) == 3 * 32


def test_a_failure_leaves_nothing_behind():
    model = Repeating()
    with pytest.raises(RuntimeError, match="shapes"):
        get_model_profile(model, (1, 5), warm_up=0)
    assert model.training and not model.layer._forward_hooks and not model._forward_pre_hooks
    assert not torch.nn.modules.module._global_forward_hooks
    with pytest.raises(ValueError, match="needs an input"):
        get_model_profile(model)


def profile_a_step_at_stage_3(file):
    recipe = Recipe(partial(LanguageModel, WIDTH, DEPTH, AttentionBlock), accumulation=2)
    engine = recipe.new_engine(3)
    profiler = FlopsProfiler(engine.module, engine)
    profiler.start_profile()
    run_steps(engine, [0])
    if engine.global_rank == 0:
        profiler.print_model_profile(output_file=file)
    profiler.end_profile()
    engine(tokens_for(0, 0, 0))
    assert profiler.get_total_params() == sum(p.numel() for p in recipe.new_model().parameters())
    return profiler.get_total_flops()


def test_a_sharded_model_counts_as_the_whole_one(tmp_path):
    assert run_ranks(2, profile_a_step_at_stage_3, tmp_path / "profile.txt") == [FORWARD] * 2
    report = (tmp_path / "profile.txt").read_text()
    assert number_after(r"LanguageModel.blocks +[\d,]+", report) == DEPTH * BLOCK
