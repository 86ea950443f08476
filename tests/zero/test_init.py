"""A model built under `zero.Init` is the one that plain construction gives, in less memory."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero import zero
from anyzero.errors import AnyzeroError, CommunicationError, ConfigError
from anyzero.utils import safe_get_full_fp32_param
from tests.support.models import Block, LanguageModel
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.setups import SETUPS, run_on
from tests.zero.test_memory import live_bytes


class BuiltAwkwardly(LanguageModel):
    """Its constructor goes back to parameters in each of the ways that real ones do."""

    def __init__(self):
        super().__init__()
        kept = self.blocks[0].up.weight.data
        self.blocks.extend(copy.deepcopy(self.blocks[1]) for _ in range(2))
        self.gain = nn.Parameter(torch.rand(()))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(19, 19))
        self.late = nn.utils.skip_init(nn.Linear, 19, 19, bias=False)
        self.apply(self.initialise)
        nn.init.orthogonal_(self.late.weight)
        self.blocks[2].up.weight.data.copy_(self.blocks[3].up.weight.data)
        with torch.no_grad():
            self.blocks[4].down.weight.add_(self.blocks[5].down.weight)
            self.embed.weight[3].zero_()
        self.blocks[5].up.bias.data = torch.rand(self.blocks[5].up.bias.shape)
        kept.mul_(0.5)

    @staticmethod
    def initialise(module):
        if isinstance(module, Block):
            module.up.weight.data.normal_(std=module.up.weight.shape[1] ** -0.5)
            nn.init.xavier_uniform_(module.down.weight)

    def body(self, x):
        return self.late(self.mix(super().body(x))) * self.gain


def build_and_train(recipe, stages):
    results = []
    for stage in stages:
        with zero.Init(config_dict_or_path={"train_batch_size": "auto"}), zero.Init():
            model = recipe.new_model(seed=dist.get_rank())
        drawn_next = torch.rand(3)
        assert all(p.numel() == 0 and p.ds_shape.numel() == p.ds_numel for p in model.parameters())
        built = {name: safe_get_full_fp32_param(p).cpu() for name, p in model.named_parameters()}
        engine, *_ = anyzero.initialize(
            model=model, optimizer=recipe.optimizer(model), config=recipe.config(stage)
        )
        assert model.norm.weight.numel() == 19  # the persistence threshold now applies
        assert hasattr(model.norm.weight, "ds_id") == (stage == 3)
        norms = run_steps(engine, range(recipe.steps))
        results.append((weights_of(engine), norms))
    return built, drawn_next, results


@pytest.mark.parametrize(("setup", "ranks"), [("shm", 3), ("gloo", 2), ("sim", 2)])
def test_one_seed_gives_the_same_weights_and_the_same_training(setup, ranks):
    recipe = Recipe(model=BuiltAwkwardly, optimizer=adamw, persistence=30)
    built, drawn, trained = zip(*run_on(setup, ranks, build_and_train, recipe, [2, 3]), strict=True)
    expected = dict(recipe.new_model().named_parameters())
    assert torch.equal(drawn[0], torch.rand(3))
    for weights in built:
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert_matches_reference(recipe, trained)


def changed_after_construction(model):
    model.blocks[1].requires_grad_(False)
    model.blocks[2] = Block(19)
    with zero.GatheredParameters(model.blocks[3].parameters()):
        model.blocks.append(copy.deepcopy(model.blocks[3]))
    with zero.GatheredParameters({*model.blocks[0].parameters()}, modifier_rank=0):
        if not dist.is_initialized() or dist.get_rank() == 0:
            model.blocks[0].up.weight.data.fill_(0.01)
    model.blocks[4].up.weight = model.blocks[5].up.weight
    return model


def built_then_changed():
    return changed_after_construction(LanguageModel())


def sharded_then_changed():
    with zero.Init():
        model = LanguageModel()
    return changed_after_construction(model)


def train_a_mix():
    engine = Recipe(model=sharded_then_changed).new_engine(3)
    norms = run_steps(engine, range(3))
    return [(weights_of(engine), norms)]


@pytest.mark.parametrize("setup", SETUPS)
def test_initialize_takes_a_mix_of_sharded_and_ordinary_parameters(setup):
    assert_matches_reference(Recipe(model=built_then_changed), run_on(setup, 2, train_a_mix))


def watch_construction():
    gc.freeze()
    samples = []

    class Watched(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(100, 100))
            samples.append(live_bytes())

    with zero.Init():
        model = nn.ModuleList([Watched() for _ in range(8)])
        model.extend(copy.deepcopy(model[0]) for _ in range(8))
        for parameter in model.parameters():
            parameter.data.normal_()
            samples.append(live_bytes())
    return max(samples), live_bytes()


def test_a_rank_holds_its_shards_and_at_most_one_whole_module():
    module = 4 * 100 * 100
    for peak, at_the_end in run_on("shm", 4, watch_construction):
        assert at_the_end == 16 * module / 4
        assert peak <= at_the_end + module


def use_the_other_forms():
    torch.manual_seed(0)
    built = nn.Linear(5, 3)
    expected = built.weight.detach().bfloat16()
    zero.Init(module=built, dtype=torch.bfloat16)
    assert (built.weight.numel(), built.weight.dtype, built.weight.ndim) == (0, torch.bfloat16, 2)
    assert built.weight.ds_status is zero.ZeroParamStatus.NOT_AVAILABLE
    with zero.GatheredParameters(built.weight):
        assert torch.equal(built.weight, expected)
        assert built.weight.ds_status is zero.ZeroParamStatus.AVAILABLE
    assert zero.Init()(nn.Linear)(2, 2).weight.partition_numel() == 2
    with zero.Init(enabled=False):
        assert nn.Linear(2, 2).weight.numel() == 4


def test_a_built_module_a_dtype_a_decorator_and_enabled():
    run_on("shm", 2, use_the_other_forms)


def misuse():
    with zero.Init():
        model = nn.Linear(4, 4)
    with (
        zero.GatheredParameters(model.weight),
        pytest.raises(ConfigError, match="after the `with` block"),
    ):
        anyzero.initialize(model=model, config=Recipe().config(3))
    with pytest.raises(AnyzeroError, match=r"Linear\.weight is sharded, so a write would be lost"):
        nn.init.zeros_(model.weight)
    with pytest.raises(AnyzeroError, match="nothing was loaded"):
        model.load_state_dict(nn.Linear(4, 4).state_dict())
    with pytest.raises(AnyzeroError, match="before initialize"):
        model(torch.ones(4))
    with pytest.raises(CommunicationError, match=r"\(3, 3\).*rank 1.*\(4, 3\)"), zero.Init():
        nn.Linear(3, 3 + dist.get_rank())
    with pytest.raises(ZeroDivisionError), zero.Init():
        nn.Linear(2, 1 // 0)
    assert nn.Linear(2, 2).weight.numel() == 4


def test_misuse_is_named_and_leaves_torch_as_it_was():
    run_on("shm", 2, misuse)


class BorrowingBlock(Block):
    def lend(self, weight):
        self.borrowed = [weight]
        zero.register_external_parameter(self, weight)

    def forward(self, x):
        return super().forward(x) + nn.functional.linear(x, self.borrowed[0])[..., :19]


class Borrowing(LanguageModel):
    def __init__(self):
        super().__init__(block=BorrowingBlock)
        for index, block in enumerate(self.blocks):
            block.lend(self.blocks[index - 1].up.weight)


def train_with_external_parameters():
    engine = Recipe(model=Borrowing).new_engine(3)
    gathered = []
    engine.module.register_forward_hook(lambda *_: gathered.append(engine.footprint().gathered))
    norms = run_steps(engine, range(3))
    assert max(gathered) < engine.footprint().weights  # which is half of the model
    return [(weights_of(engine), norms)]


def test_a_declared_external_parameter_does_not_stay_whole():
    results = run_on("shm", 2, train_with_external_parameters)
    assert_matches_reference(Recipe(model=Borrowing), results)
