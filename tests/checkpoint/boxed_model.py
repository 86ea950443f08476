"""A model whose tensors can be cut into any boxes, since its forward puts them together again."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import anyzero
from anyzero.mesh import ParamSpec
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.param_spec import Box
from anyzero.parallel.splitting import cut, held_if, intersect, shares
from tests.checkpoint.models import ADAMW, decay
from tests.mesh.split_model import SumInBackward, SumInForward

VOCABULARY, WIDTH, HIDDEN, EXPERTS, BATCH = 11, 6, 7, 3, 4


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = {}
        """For each tensor that is split: its unsplit shape, its box, and its groups by axis."""

    def unsplit(self, name):
        local = getattr(self, name)
        if name not in self.places:
            return local
        shape, box, groups = self.places[name]
        assert local.shape == box.sizes, f"forward was given {name} of shape {local.shape}"
        values = local.new_zeros(shape) + 0 * local.sum()
        box.put(values, local)
        for axis, group in groups.items():
            values = SumInForward.apply(values, group)
            values = SumInBackward.apply(values, group) if axis == "ep" else values
        return values

    def own(self, name, values):
        return self.places[name][1].take(values) if name in self.places else values


class Block(Part):
    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.randn(2 * HIDDEN, WIDTH) / 2)
        self.down = nn.Parameter(torch.randn(WIDTH, HIDDEN) / 2)
        self.frozen = nn.Parameter(torch.randn(HIDDEN), requires_grad=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4)
        self.register_buffer("running", torch.randn(2, HIDDEN))

    def forward(self, x, data_rank):
        gate, up = functional.linear(x, self.unsplit("fused")).chunk(2, -1)
        x = x + functional.linear(gate.tanh() * up + self.unsplit("frozen"), self.unsplit("down"))
        counts = torch.arange(2.0 * HIDDEN, device=x.device).view(2, -1) + data_rank
        self.running += self.own("running", counts)
        return x + torch.einsum("...i,eij->...j", x, self.unsplit("experts")).tanh()


class Solo(Part):
    """As a pipeline's layer is, it is on one rank alone, and only there does its state change."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("with_spec", torch.tensor(0))
        self.register_buffer("without_spec", torch.zeros(2))
        self.calls = 0

    def forward(self, x):
        if self.gain.numel():
            self.with_spec += 2
            self.without_spec += 3
            self.calls += 1
        return x + self.unsplit("gain") * functional.linear(x, self.unsplit("weight"))

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Table(Part):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        weight = self.unsplit("weight")
        return functional.linear(x, weight) if x.is_floating_point() else weight[x]


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = Table(nn.Parameter(torch.randn(VOCABULARY, WIDTH) / 2))
        self.block, self.solo, self.norm = Block(), Solo(), nn.LayerNorm(WIDTH)
        self.head = Table(self.embed.weight)
        self.dropout = nn.Dropout(0)

    def forward(self, tokens, data_rank=0):
        x = self.dropout(self.solo(self.block(self.embed(tokens), data_rank)))
        logits = self.head(self.norm(x)).float()
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def specs_of(model, shape, rank):
    """Uneven boxes, with two runs, cut in two dimensions, and held by one rank alone."""
    block, solo, specs = model.block, model.solo, {}
    if (ranks := shape.size_of(["tp"])) > 1:
        place = shape.index_along(["tp"], rank)
        hidden, rows = shares(HIDDEN, ranks)[place], shares(VOCABULARY, ranks)[-1 - place]
        second = range(HIDDEN + hidden.start, HIDDEN + hidden.stop)
        for tensor, dim, runs in [
            (model.embed.weight, 0, [rows]),
            (block.fused, 0, [hidden, second]),
            (block.down, 1, [hidden]),
            (block.frozen, 0, [hidden]),
            (block.running, 1, [hidden]),
            (block.experts, 2, [shares(WIDTH, ranks)[place]]),
        ]:
            specs[tensor] = cut("tp", tensor.shape, dim, runs)
        for tensor in (solo.weight, solo.gain, solo.with_spec):
            specs[tensor] = held_if("tp", tensor.shape, place == ranks - 1)
    if (ranks := shape.size_of(["ep"])) > 1:
        own = shares(EXPERTS, ranks)[shape.index_along(["ep"], rank)]
        spec = cut("ep", block.experts.shape, 0, [own])
        specs[block.experts] = intersect(specs.get(block.experts, ParamSpec()), spec)
    return specs


def split(model, sizes):
    """Cut the model's tensors for that mesh, and return their specs."""
    shape = MeshShape(sizes)
    mesh, specs = Mesh(shape), specs_of(model, shape, dist.get_rank())
    for module in model.modules():
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            if spec := specs.get(tensor):
                groups = {axis: mesh.group([axis]).process_group for axis in spec.split_over}
                module.places[name] = spec.shape, Box.of(spec.ranges), groups
    for tensor, spec in specs.items():
        tensor.data = Box.of(spec.ranges).take(tensor.detach())
    return specs


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def adamw(model):
    return torch.optim.AdamW(trained(model), **ADAMW)


def new_engine(sizes, stage, optimizer=adamw, seed=0, zero=(), **config):
    model = Model(seed)
    specs = split(model, sizes)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 10, **dict(zero)}
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    return anyzero.initialize(
        model=model,
        optimizer=optimizer and optimizer(model),
        lr_scheduler=optimizer and decay,
        config={"train_batch_size": BATCH, "gradient_clipping": 0, "zero_optimization": zero}
        | config,
        mesh=sizes,
        param_specs=specs,
    )[0]


def batch(step):
    return torch.randint(VOCABULARY, (BATCH, 5), generator=torch.Generator().manual_seed(step))


def train(engine, steps):
    for _ in range(steps):
        tokens = batch(engine.global_steps).chunk(engine.dp_world_size)[engine.dp_rank]
        engine.backward(engine(tokens.to(engine.device), engine.dp_rank))
        engine.step()
    return engine


def reference(steps, optimizer=adamw):
    """The model after so many steps in plain PyTorch."""
    model = Model()
    stepper = optimizer(model)
    scheduler = decay(stepper)
    for step in range(steps):
        model(batch(step)).backward()
        stepper.step()
        stepper.zero_grad()
        scheduler.step()
    return model


def assert_same_state(state, expected, tolerance=2e-5):
    """Both are state dicts."""
    state, expected = dict(state), dict(expected)
    assert state.pop("solo._extra_state") == expected.pop("solo._extra_state")
    torch.testing.assert_close(state, expected, atol=tolerance, rtol=tolerance)
