"""Scenarios for two ranks: models with code that is not transformers', and random numbers."""

import warnings
from functools import partial
from types import MethodType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, dropout, pad

from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.runtime.sequence_parallel.ulysses_sp import TiledMLP
from tests.parallel.sequence_calls import BATCH, close, register
from tests.parallel.sequences import job_of, own_slice, plain
from tests.parallel.support import tiny_model

# None of these uses a name that gives it away.
MIXINGS = {
    "a shift": lambda x: x + pad(x[:, :-1], (0, 0, 1, 0)),
    "a mean": lambda x: x + x.mean(1, keepdim=True),
    "a place": lambda x: x * torch.linspace(0, 1, x.size(1))[:, None].to(x),
}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class ShiftingInTraining(nn.Module):
    def forward(self, x):
        return dropout(MIXINGS["a shift"](x), 0.3) if self.training else x


class Gated(nn.Module):
    """Its function has no effect until the gate has been trained."""

    def __init__(self, function, gate=lambda weight, x: weight.tanh().to(x) * x, shape=(40,)):
        super().__init__()
        self.function, self.gate = function, gate
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return x + self.gate(self.weight, self.function(x))


class Noisy(nn.Module):
    """It has noise of several kinds, counts its tokens, and leaves a loss for the script."""

    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(()))
        self.penalty = None

    def forward(self, x):
        self.tokens += x.size(1)
        self.penalty = x.square().mean()
        jitter = torch.empty_like(x).uniform_(0.5, 1.5)
        return dropout(x * jitter + torch.randn_like(x), 0.5, self.training)


def subclassed(module, change=lambda output: output):
    """The module becomes one of a script's own class, which may change its output."""
    base = type(module)

    def forward(self, *args, **kwargs):
        return change(base.forward(self, *args, **kwargs))

    members = {"forward": forward, "__module__": __name__}
    module.__class__ = type(f"Own{base.__name__}", (base,), members)


def harmless(architecture="llama", **settings):
    """Every level of the model has the script's own code, and the MLPs are tiled."""
    model = tiny_model(architecture, **settings)
    for layer in model.model.layers:
        subclassed(layer)
        subclassed(layer.self_attn)
        tiled = partial(TiledMLP.apply, type(layer.mlp).forward, shards=2)
        if architecture == "llama":
            layer.mlp.forward = MethodType(tiled, layer.mlp)
    if architecture == "llama":  # transformers would no longer record a mixture's routers
        subclassed(model.model)
        subclassed(model)
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model


def with_own_head():
    """Its loss also has a term for the token after the next."""
    model = tiny_model()

    def forward(self, input_ids, labels, **kwargs):
        output = type(self).forward(self, input_ids, **kwargs)
        logits = output.logits
        further = cross_entropy(logits[:, :-2].flatten(0, 1), labels[:, 2:].flatten())
        return type(output)(loss=self.loss_function(logits, labels, logits.size(-1)) + further)

    model.forward = MethodType(forward, model)
    return model


def mixing_in_outside_code_is_refused():
    for mix in MIXINGS.values():
        for dtype in (torch.float32, torch.bfloat16):
            model = tiny_model().to(dtype)
            model.model.layers[1].mlp.act_fn = Applying(mix)
            engine = job_of(2, model=lambda model=model: model).new_engine()
            with pytest.raises(AnyzeroError, match="Applying mixes tokens"):
                engine(**BATCH)
    model = tiny_model()
    subclassed(model.model.layers[0].self_attn, lambda out: (MIXINGS["a shift"](out[0]), None))
    register(model)
    with pytest.raises(AnyzeroError, match="OwnLlamaAttention mixes tokens"):
        model(**own_slice(BATCH, dist.get_rank(), 2))
    model = tiny_model()
    forward = model.model.forward

    def smeared(input_ids, inputs_embeds, **kwargs):
        embedded = MIXINGS["a shift"](model.model.embed_tokens(input_ids))
        return forward(inputs_embeds=embedded, **kwargs)

    model.model.forward = smeared
    register(model)
    with pytest.raises(AnyzeroError, match="LlamaModel mixes tokens"):
        model(**own_slice(BATCH, dist.get_rank(), 2))


def engine_with(activation, **fields):
    model = tiny_model()
    model.model.layers[1].mlp.act_fn = activation
    return job_of(2, model=lambda: model, **fields).new_engine()


def mixing_that_has_not_begun_is_refused():
    engine = engine_with(ShiftingInTraining())
    engine.eval()(**BATCH)
    with pytest.raises(AnyzeroError, match="ShiftingInTraining mixes tokens"):
        engine.train()(**BATCH)
    shift = MIXINGS["a shift"]
    for stage, gated in [(3, Gated(shift)), (1, Gated(shift, lambda w, x: x @ w.T, (40, 40)))]:
        with pytest.raises(AnyzeroError, match="Gated mixes tokens"):
            engine_with(gated, stage=stage)(**BATCH)


def the_probe_leaves_harmless_code_as_it_was():
    noisy, gated = Noisy(), Gated(torch.sin, lambda weight, x: weight.expand(x.shape) * x)
    engine = engine_with(nn.Sequential(noisy, gated))
    subclassed(engine.model.layers[1])
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setenv("LOCAL_RANK", "0")
        warnings.simplefilter("error", AnyzeroWarning)
        engine.backward(engine(**BATCH).loss + noisy.penalty)
    assert noisy.tokens == 7 - dist.get_rank()
    assert noisy.penalty.requires_grad
    assert not gated.weight.any()


def only_code_that_cannot_be_probed_is_warned_of():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "0")
        for settings in ({}, {"bf16": {"enabled": True}}):
            engine = job_of(2, model=harmless, config=settings).new_engine()
            with warnings.catch_warnings():
                warnings.simplefilter("error", AnyzeroWarning)
                engine(**BATCH)
        for function in [
            lambda x: x.view(2, 7 - dist.get_rank(), -1),
            lambda x: x * torch.randint(9, x.shape),
        ]:
            with pytest.warns(AnyzeroWarning, match="could not confirm that Applying"):
                engine_with(Applying(function))(**BATCH)


def labels_that_were_cut_unshifted_all_count():
    job, batch = job_of(2), plain(0, 0, 0)
    model, reference = job.new_model(), job.new_model()
    register(model)
    own = {name: value.tensor_split(2, 1)[dist.get_rank()] for name, value in batch.items()}
    total = model(**own, num_items_in_batch=24).loss.detach()
    dist.all_reduce(total)
    close(total, reference(**batch).loss)


def a_loss_that_would_shift_twice_is_refused():
    model = tiny_model()

    def forward(self, input_ids, labels, **kwargs):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model.forward = MethodType(forward, model)
    register(model)
    own = own_slice(plain(0, 0, 0), dist.get_rank(), 2)
    with pytest.raises(AnyzeroError, match="ignores shift_labels"):
        model(**own, labels=own["shift_labels"])


def each_slice_has_its_own_dropout():
    """The ranks are seeded alike, and must stay alike, although their slices differ in length."""
    masks, gradients = [], []
    for checkpoints in (False, True):
        model = job_of(2, settings={"attention_dropout": 0.5}).new_model()
        model.model.layers[0].mlp.act_fn = dropping = nn.Dropout()
        if checkpoints:
            model.activation_checkpointing_enable({"use_reentrant": False})
        else:
            dropping.register_forward_hook(lambda _, __, output: masks.append(output[0, :6] == 0))
        register(model)
        own = own_slice(plain(0, 0, 0), dist.get_rank(), 2)
        for _ in range(2):
            model(**own, labels=own["shift_labels"]).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    close(*gradients)
    found = [None, None]
    dist.all_gather_object(found, (masks[0], torch.rand(1)))
    assert not torch.equal(masks[0], masks[1])
    assert not torch.equal(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]
    model.model.layerdrop = 0.1
    with pytest.raises(ConfigError, match="layerdrop"):
        register(model)


ON_TWO_RANKS = [
    mixing_in_outside_code_is_refused,
    mixing_that_has_not_begun_is_refused,
    the_probe_leaves_harmless_code_as_it_was,
    only_code_that_cannot_be_probed_is_warned_of,
    labels_that_were_cut_unshifted_all_count,
    a_loss_that_would_shift_twice_is_refused,
    each_slice_has_its_own_dropout,
]
