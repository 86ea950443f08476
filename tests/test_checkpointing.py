"""`anyzero.checkpointing` against the same model with no checkpoints."""

import copy
import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anyzero
from anyzero import checkpointing
from anyzero.config import parse_config
from anyzero.errors import AnyzeroError, ConfigError
from tests.sim.support import on_sim, on_sim_ranks, synchronisations_in
from tests.support.models import Block, LanguageModel, tokens_for
from tests.support.parity import Recipe, assert_matches_reference, train_each
from tests.support.ranks import run_alone, run_ranks
from tests.support.setups import run_on


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


class NoisyBlock(Block):
    def forward(self, x, *, scale):
        return x + scale * F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.4)


class NoisyModel(LanguageModel):
    """Its noise depends on the batch alone, so that ranks and the reference draw the same."""

    def __init__(self, call):
        super().__init__(depth=4, block=NoisyBlock)
        self.call = call
        self.blocks[1].up.requires_grad_(False)

    def forward(self, tokens):
        torch.manual_seed(int(tokens.sum()))
        return super().forward(tokens)

    def body(self, x):
        for block in (*self.blocks, self.blocks[0]):
            x = self.call(block, x, scale=x.mean().cos())
        return x


def train_checkpointed(on_host):
    checkpointing.configure(None, checkpoint_in_cpu=on_host)
    return train_each(Recipe(partial(NoisyModel, checkpointing.checkpoint), accumulation=2), [0, 3])


def train_both_ways(accelerator=None):
    return train_checkpointed(False) + train_checkpointed(True)


def test_training_with_dropout_matches_plain_pytorch():
    plain = Recipe(partial(NoisyModel, directly), accumulation=2)
    assert_matches_reference(plain, run_ranks(2, train_both_ways))


def test_training_on_a_device_matches_plain_pytorch_with_no_race():
    results, faults = on_sim_ranks(2, train_both_ways)
    assert faults == ([], [])
    assert_matches_reference(Recipe(partial(NoisyModel, directly), accumulation=2), results)


def awkward_calls(call, device):
    """Gradients, and the next random numbers, after calls that checkpoints often get wrong."""
    torch.manual_seed(0)
    first, second = nn.Linear(6, 6).to(device), nn.Linear(5, 6).to(device)
    data = torch.randn(4, 3, 6).to(device)

    def noisy(layer, x):
        return F.dropout(layer(x), 0.5).tanh() * torch.rand(()).item()

    def follow_autocast():  # by hand, because the simulated device has no rules of its own
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with torch.autocast(device, enabled=False):
            return noisy(first, data).to(dtype).sin().float()

    with torch.autocast(device, torch.bfloat16):
        x = call(follow_autocast)
    x = call(lambda x: {"out": noisy(second, x)}, x[..., 1:])["out"]
    x = call(lambda x: call(noisy, first, x).sin(), x.transpose(0, 1))
    x = call(lambda debug: noisy(first, debug), debug=x[:1].expand(3, 4, 6))
    x = call(lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0], x)
    torch.rand(3, device=device), torch.rand(3)
    x.sum().backward(retain_graph=True)
    x.square().sum().backward()
    gradients = [p.grad.cpu() for p in (*first.parameters(), *second.parameters())]
    return gradients, torch.rand(3, device=device).cpu(), torch.rand(3)


def compare_awkward_calls(accelerator=None):
    device = anyzero.get_accelerator().device_name()
    expected = awkward_calls(directly, device)
    for on_host in (False, True):
        checkpointing.configure(None, checkpoint_in_cpu=on_host)
        found = awkward_calls(checkpointing.non_reentrant_checkpoint, device)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "run",
    [run_alone, on_sim, partial(on_sim, without="streams,pinning")],
    ids=["cpu", "sim", "bare"],
)
def test_randomness_autocast_and_strides_are_as_they_first_were(run):
    run(compare_awkward_calls)


WIDTH, ROWS, DEPTH = 16, 512, 8


def held_after_forward(sim, call):
    layers = [nn.Linear(WIDTH, WIDTH).to("sim") for _ in range(DEPTH)]
    results = [torch.ones(ROWS, WIDTH, device="sim")]
    before = sim.memory_allocated()

    def forward():
        for layer in layers:
            results.append(call(lambda layer, x: layer(x).sin().cos(), layer, results.pop()))

    waits = synchronisations_in(forward)
    held = sim.memory_allocated() - before
    waits += synchronisations_in(results[0].sum().backward)
    return held / (ROWS * WIDTH * 4), waits


def held_under_each_setting(sim, config_file):
    found = [held_after_forward(sim, directly), held_after_forward(sim, checkpointing.checkpoint)]
    for overrides in ({}, {"checkpoint_in_cpu": False}):
        checkpointing.configure(None, deepspeed_config=config_file, **overrides)
        found.append(held_after_forward(sim, checkpointing.checkpoint))
    return found


def test_device_memory_falls_and_the_host_never_waits(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(json.dumps({"activation_checkpointing": {"cpu_checkpointing": True}}))
    found = on_sim(held_under_each_setting, file)
    assert found == [(3 * DEPTH, 0), (DEPTH, 0), (1, 0), (DEPTH, 0)]


def held_after_each_config(sim):
    found = []
    for section in ({"cpu_checkpointing": True}, {}, {"cpu_checkpointing": False}):
        config = parse_config({"activation_checkpointing": section})
        checkpointing._apply_config(config.activation_checkpointing)
        found.append(held_after_forward(sim, checkpointing.checkpoint)[0])
    return found


def test_a_config_that_is_silent_leaves_the_setting():
    assert on_sim(held_after_each_config) == [1, 1, DEPTH]


def change_inputs_in_place(sim):
    checkpointing.configure(None, checkpoint_in_cpu=True)
    x, mask = torch.ones(3, device="sim", requires_grad=True), torch.ones(3, device="sim")
    y = checkpointing.checkpoint(torch.mul, x + 1, mask)
    mask.zero_()
    with pytest.raises(AnyzeroError, match="changed in place"):
        y.sum().backward()
    with pytest.raises(AnyzeroError, match="changed in place"):
        checkpointing.checkpoint(torch.relu_, x + 1)
    sim.take_faults()  # that write did race with the copy, which is why it is refused


def test_an_input_that_changes_in_place_is_an_error():
    on_sim(change_inputs_in_place)


def drop_with_the_tracker():
    tracker, device = checkpointing.get_cuda_rng_tracker(), anyzero.get_accelerator().device_name()
    rank, group = torch.distributed.get_rank(), torch.distributed.group.WORLD
    with pytest.raises(ConfigError, match="configure with your mpu"):
        checkpointing.model_parallel_cuda_manual_seed(7)
    checkpointing.configure(SimpleNamespace(get_model_parallel_group=lambda: group))

    def body(x):
        with tracker.fork():
            own = torch.rand(8, device=device)
        return (x * own).square() + torch.rand(8, device=device)

    results = []
    for call in (directly, checkpointing.checkpoint):
        checkpointing.model_parallel_cuda_manual_seed(7)
        x = torch.ones(8, device=device, requires_grad=True)
        (first := call(body, x)).sum().backward()
        results.append([t.detach().cpu() for t in (first, x.grad, body(x))])
    torch.testing.assert_close(*results, rtol=0, atol=0)

    theirs = torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False)
    with pytest.raises(AnyzeroError, match="nothing has rewound it"):
        theirs.sum().backward()

    draws = []
    for seed in (7 + 2718 + rank, 7):
        anyzero.get_accelerator().manual_seed(seed)
        draws.append(torch.rand(8, device=device).cpu())
    torch.testing.assert_close(results[0][0], draws[0].square() + draws[1])


def test_the_trackers_streams_differ_by_tensor_rank_and_are_replayed():
    run_on("sim", 2, drop_with_the_tracker)


def use_as_deepspeed_scripts_do():
    assert not checkpointing.is_configured()
    checkpointing.configure(
        mpu_=None,
        partition_activations=True,
        contiguous_checkpointing=True,
        checkpoint_in_cpu=None,
        profile=None,
    )
    checkpointing.reset()
    assert checkpointing.is_configured()
    x = torch.ones(2, requires_grad=True)
    assert checkpointing.checkpoint(lambda x: (x * 2,), x).tolist() == [2, 2]
    assert checkpointing.checkpoint(lambda x: [x * 2, None], x)[1:] == (None,)

    torch.manual_seed(0)
    model = LanguageModel(depth=1)
    plain = copy.deepcopy(model)
    body = partial(checkpointing.checkpoint, model.blocks[0])
    model.body = torch.compile(body, backend="aot_eager", fullgraph=True)
    for each in (model, plain):
        each(tokens_for(0, 0, 0)).backward()
    torch.testing.assert_close(model.embed.weight.grad, plain.embed.weight.grad)


def test_deepspeeds_calls_work_and_compile():
    run_alone(use_as_deepspeed_scripts_do)
