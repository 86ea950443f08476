"""Run under DeepSpeed's interpreter on four ranks: train and save, split in each of its ways."""

import copy
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.checkpoint.models import ADAMW, decay

STEPS, BATCH, VOCABULARY, WIDTH = 2, 4, 24, 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}


def causal(architecture, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(architecture, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("scale", torch.rand(WIDTH))

    def forward(self, x):
        return (super().forward(x) * self.scale.to(x.dtype)).tanh()


class Layers(nn.Module):
    """It has the names of the `PipelineModule` below."""

    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"embed": nn.Embedding(VOCABULARY, WIDTH)})
        for number in (1, 2, 3):
            self.add_module(str(number), Counting())
        self.get_submodule("2").requires_grad_(False)

    def forward(self, input_ids, labels):
        x = self.tied_modules["embed"](input_ids)
        for number in "123":
            x = self.get_submodule(number)(x)
        return SimpleNamespace(loss=loss_of(as_head(self.tied_modules["embed"], x), labels))


def as_head(embedding, x):
    return functional.linear(x, embedding.weight)


class Wide(nn.Module):
    """A layer that two tensor ranks can divide between them."""

    def __init__(self):
        super().__init__()
        self.fused, self.down = nn.Linear(WIDTH, 12), nn.Linear(6, WIDTH, bias=False)
        self.enter = self.leave = lambda x: x

    def forward(self, x):
        gate, up = self.fused(self.enter(x)).chunk(2, -1)
        return self.leave(self.down(gate.tanh() * up))


class WideLayers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(VOCABULARY, WIDTH), Wide(), Wide(), nn.LayerNorm(WIDTH))

    def forward(self, input_ids, labels):
        return SimpleNamespace(loss=loss_of(super().forward(input_ids), labels))


class WithMoE(nn.Module):
    """`layer` is DeepSpeed's class or ours. Its tensors' values follow from their names."""

    def __init__(self, layer, expert_ranks=1):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        expert = nn.Sequential(Counting(), nn.Linear(WIDTH, WIDTH).requires_grad_(False))
        self.moe = layer(WIDTH, expert, 4, expert_ranks, drop_tokens=False, use_rts=False)
        self.fill(first_expert=0)

    def fill(self, first_expert):
        for name, tensor in self.state_dict().items():
            start, found, rest = name.partition("deepspeed_experts.")
            name = f"{start}{int(rest[0]) + first_expert}{rest[1:]}" if found else name
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            tensor.copy_(0.3 * torch.randn(tensor.shape, generator=generator))

    def forward(self, input_ids, labels):
        return SimpleNamespace(loss=loss_of(self.moe(self.embed(input_ids))[0], labels))


MODELS = {
    "llama": lambda: causal("llama"),
    "one_head": lambda: causal("llama", num_key_value_heads=1),
    "qwen2": lambda: causal("qwen2", tie_word_embeddings=True),
    "mixtral": lambda: causal("mixtral", num_local_experts=4, num_experts_per_tok=2),
    "qwen2_moe": lambda: causal(
        "qwen2_moe", num_experts=4, shared_expert_intermediate_size=8, **MOE
    ),
    "deepseek_v3": lambda: causal(
        "deepseek_v3",
        **MOE,
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 6},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
    ),
    "wide": WideLayers,
    "layers": Layers,
}


def new_model(name, moe_layer=None, seed=0):
    torch.manual_seed(seed)
    return WithMoE(moe_layer) if name == "moe" else MODELS[name]()


def batch(step, rank=0, ranks=1):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH, 6), generator=generator).chunk(ranks)[rank]


def groups_of(model, has_names=False):
    """Biases have settings of their own."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]

    def members(are_biases):
        return [(n, p) if has_names else p for n, p in trained if n.endswith(".bias") == are_biases]

    biases = {"params": members(True), "weight_decay": 0.0, "lr": 0.02, "name": "biases"}
    return [g for g in ({"params": members(False), "name": "weights"}, biases) if g["params"]]


def start(model, case, ranks, config=(), **arguments):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": BATCH // ranks,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": case.stage},
        **case.config,
        **dict(config),
    }
    if "optimizer" in config:  # so that DeepSpeed makes the groups of experts
        arguments["model_parameters"] = None if case.has_one_group else groups_of(model)
    else:
        has_names = case.stage == 0 and not case.is_rounded
        arguments["optimizer"] = torch.optim.AdamW(groups_of(model, has_names), **ADAMW)
    return deepspeed.initialize(model=model, config=config, lr_scheduler=decay, **arguments)[0]


def train(engine, rank, ranks):
    for step in range(STEPS):
        tokens = batch(step, rank, ranks)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    return engine


def with_autotp(case):
    config = {"tensor_parallel": {"autotp_size": 2, **case.config.get("tensor_parallel", {})}}
    return train(start(new_model(case.model), case, 2, config), dist.get_rank() // 2, 2)


def with_autoep(case):
    section = {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}
    engine = start(new_model(case.model), case, 4, {"expert_parallel": section, **OWN_OPTIMIZER})
    return train(engine, dist.get_rank(), 4)


def with_moe_layer(case):
    from deepspeed.moe.layer import MoE

    model, rank = WithMoE(MoE, expert_ranks=2), dist.get_rank()
    model.fill(
        first_expert=2 * (rank // 2 if DATA_FIRST.keys() <= case.config.keys() else rank % 2)
    )
    return train(start(model, case, 4, OWN_OPTIMIZER if case.stage else {}), rank, 4)


def with_ulysses_groups(case):
    """They name the files as if the model were split. Each rank has whole sequences here."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu

    mpu.initialize_sequence_parallel(2)
    engine = start(new_model(case.model), case, 2, mpu=mpu)
    for step in range(STEPS):
        tokens = batch(step, dist.get_rank(), 4)
        engine.backward(engine(input_ids=tokens, labels=tokens).loss / 2)
        engine.step()
    return engine


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, in_backward):
        ctx.group, ctx.in_backward, x = group, in_backward, x.clone()
        if not in_backward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        if ctx.in_backward:
            dist.all_reduce(gradient := gradient.clone(), group=ctx.group)
        return gradient, None, None


def split_by_hand(model, group):
    for layer in (module for module in model.modules() if isinstance(module, Wide)):
        for parameter in layer.fused.parameters():
            parameter.data = torch.cat(parameter.data.chunk(4)[group.rank() :: 2])
        layer.down.weight.data = layer.down.weight.data.chunk(2, 1)[group.rank()].clone()
        layer.enter = lambda x: Sum.apply(x, group, True)
        layer.leave = lambda x: Sum.apply(x, group, False)
    return model


def with_mpu(case):
    (data, _), (tensor, _) = map(
        dist.new_subgroups_by_enumeration, ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    )
    mpu = SimpleNamespace()
    for kind, group in {"data": data, "model": tensor, "tensor_model": tensor}.items():
        setattr(mpu, f"get_{kind}_parallel_group", lambda group=group: group)
        setattr(mpu, f"get_{kind}_parallel_rank", group.rank)
        setattr(mpu, f"get_{kind}_parallel_world_size", group.size)
    model = split_by_hand(new_model(case.model), tensor)
    return train(start(model, case, 2, mpu=mpu), data.rank(), 2)


def train_pipeline(engine, ranks):
    for step in range(STEPS):
        engine.train_batch(iter([(batch(step, engine.grid.get_data_parallel_rank(), ranks),) * 2]))
    return engine


def as_pipeline(model, pipe):
    """`pipe` is DeepSpeed's package or ours."""
    embed = "embed", nn.Embedding, VOCABULARY, WIDTH
    layers = [pipe.TiedLayerSpec(*embed), *map(model.get_submodule, "123")]
    layers.append(pipe.TiedLayerSpec(*embed, forward_fn=as_head))
    return pipe.PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")


def with_pipeline(case):
    from deepspeed import pipe

    module = as_pipeline(model := new_model(case.model), pipe)
    module.tied_modules.load_state_dict(model.tied_modules.state_dict())
    return train_pipeline(start(module, case, 2), 2)


def with_pipeline_and_mpu(case):
    from deepspeed.pipe import PipelineModule
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    tensor, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    layers = list(split_by_hand(new_model(case.model), tensor))
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
    module = PipelineModule(layers, topology=topology, loss_fn=loss_of, partition_method="uniform")
    config = {"pipeline": {"pipe_partitioned": False, "grad_partitioned": False}}
    return train_pipeline(start(module, case, 1, config), 1)


class Case(NamedTuple):
    run: Callable
    model: str
    stage: int
    config: dict = {}  # noqa: RUF012
    options: tuple = ()
    """What `import` must be told."""

    @property
    def is_rounded(self):
        return "bf16" in self.config or "fp16" in self.config

    @property
    def has_one_group(self):
        return self.run is with_autoep


OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": ADAMW | {"torch_adam": True}}}
BF16 = {"bf16": {"enabled": True}}
# With any other scale, the moments that DeepSpeed saves at stage 0 are too small by that scale.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 0}}
DATA_FIRST = {"use_data_before_expert_parallelism": True}
BY_HAND = ("--split=*.fused.*=0:1,1", "--split=*.down.weight=1", "--split=*=whole")
COLUMN = {"partition_type": "column"}
FUSED_LAYERS = [
    {"patterns": [r".*1\.fused\.weight$"], **COLUMN, "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*2\.fused\.weight$"], **COLUMN, "shape": [2, -1, WIDTH], "partition_dim": 1},
    {"patterns": [r".*\.down\.weight$"], "partition_type": "row"},
]
FUSED = {"partition_config": {"use_default_specs": False, "layer_specs": FUSED_LAYERS}}
CASES = {
    "pipeline-1": Case(with_pipeline, "layers", 1),
    "pipeline-0": Case(with_pipeline, "layers", 0, options=("--tied=0=embed",)),
    "pipeline-0-fp16": Case(with_pipeline, "layers", 0, FP16, ("--tied=0=embed",)),
    "pipeline-mpu-1": Case(with_pipeline_and_mpu, "wide", 1, options=BY_HAND),
    "mpu-2": Case(with_mpu, "wide", 2, options=BY_HAND),
    "mpu-0-bf16": Case(with_mpu, "wide", 0, BF16, BY_HAND),
    "moe-0": Case(with_moe_layer, "moe", 0),
    "moe-1-data-first": Case(with_moe_layer, "moe", 1, DATA_FIRST),
    "moe-2": Case(with_moe_layer, "moe", 2),
    "autoep-mixtral-0-fp16": Case(with_autoep, "mixtral", 0, FP16),
    "autoep-mixtral-1": Case(with_autoep, "mixtral", 1),
    "autoep-deepseek-2": Case(with_autoep, "deepseek_v3", 2),
    "autoep-qwen2-3": Case(with_autoep, "qwen2_moe", 3),
    "autotp-qwen2-0": Case(with_autotp, "qwen2", 0),
    "autotp-llama-1": Case(with_autotp, "llama", 1),
    "autotp-qwen2-3": Case(with_autotp, "qwen2", 3),
    "autotp-one-head-2": Case(with_autotp, "one_head", 2),
    "fused-autotp-2": Case(with_autotp, "wide", 2, {"tensor_parallel": FUSED}),
    "ulysses-2": Case(with_ulysses_groups, "wide", 2),
}


def save(name, folder, fresh_groups):
    from deepspeed.utils import groups

    vars(groups).update(copy.deepcopy(fresh_groups))  # it keeps one job's groups for the next
    CASES[name].run(CASES[name]).save_checkpoint(folder / name, client_state={"epoch": 7})


def main(folder):
    import deepspeed
    from deepspeed.utils import groups

    deepspeed.init_distributed("gloo")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU
    values = {name: value for name, value in vars(groups).items() if name[:2] != "__"}
    fresh = {name: v for name, v in values.items() if isinstance(v, type(None) | int | dict)}
    for name in CASES:
        save(name, folder, fresh)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
