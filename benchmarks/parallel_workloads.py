"""One training step of each kind of parallelism's workload, under each engine.

All engines of a mode start from the same weights and tokens, in fp32, and so reach the same loss.
The models are transformers' Llama and Qwen3-MoE.
"""

import json
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

from engines import ADAMW

Step = Callable[[], Tensor]
"""It returns a loss, whose mean over the ranks is the whole batch's."""

VOCABULARY, HEAD_SIZE, MAX_NORM = 4096, 64, 1.0


def tokens_of(args: Namespace) -> tuple[Tensor, Tensor]:
    """The whole step's inputs and labels."""
    data = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (args.batch, args.length + 1), generator=data)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def model_config(args: Namespace) -> Any:
    heads = args.width // HEAD_SIZE
    make: Any = transformers.LlamaConfig
    if args.mode == "ep":
        routing = {"num_experts": args.experts, "num_experts_per_tok": 2, "norm_topk_prob": True}
        make = partial(transformers.Qwen3MoeConfig, moe_intermediate_size=args.width, **routing)
    return make(
        vocab_size=VOCABULARY,
        max_position_embeddings=args.length,
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        intermediate_size=11 * args.width // 4,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        head_dim=HEAD_SIZE,
        attn_implementation="sdpa",
        use_cache=False,
    )


def whole_model(args: Namespace) -> Any:
    config = model_config(args)
    torch.manual_seed(0)
    is_dense = args.mode != "ep"
    return (transformers.LlamaForCausalLM if is_dense else transformers.Qwen3MoeForCausalLM)(config)


class Block(nn.Module):
    """A Llama's decoder layer that takes one tensor, as a pipeline's layers must."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.layer = modeling_llama.LlamaDecoderLayer(config, index)
        self.rotary = modeling_llama.LlamaRotaryEmbedding(config)

    def forward(self, x: Tensor) -> Any:
        positions = torch.arange(x.size(1)).unsqueeze(0)
        return self.layer(x, position_embeddings=self.rotary(x, positions))


class PipelineLayer(nn.Sequential):
    """The embedding, a block or the head. It has the same weights wherever it is built."""

    def __init__(self, args: Namespace, index: int) -> None:
        super().__init__()
        torch.manual_seed(index)
        if index == 0:
            self.append(nn.Embedding(VOCABULARY, args.width))
        elif index <= args.layers:
            self.append(Block(model_config(args), index - 1))
        else:
            self.append(modeling_llama.LlamaRMSNorm(args.width))
            self.append(nn.Linear(args.width, VOCABULARY, bias=False))


def layers_of(args: Namespace, indices: Iterable[int]) -> nn.Sequential:
    return nn.Sequential(*(PipelineLayer(args, index) for index in indices))


# ---- anyzero and DeepSpeed, which run the same script --------------------------------------------


def start_engine(
    library: Any, args: Namespace, model: nn.Module, keys: dict[str, Any], mpu: Any = None
) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "gradient_clipping": MAX_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": args.stage},
        "steps_per_print": 10**9,
        **keys,
        **json.loads(args.config),
    }
    parameters = model.parameters()
    return library.initialize(model=model, model_parameters=parameters, config=config, mpu=mpu)[0]


def engine_step(engine: Any, labels: Tensor, share: float = 1.0, **inputs: Tensor) -> Tensor:
    loss = loss_of(engine(**inputs).logits, labels)
    engine.backward(share * loss)
    engine.step()
    return loss


def tensor_step(library: Any, args: Namespace) -> Step:
    keys = {"tensor_parallel": {"autotp_size": dist.get_world_size()}}
    engine, (inputs, labels) = start_engine(library, args, whole_model(args), keys), tokens_of(args)
    return partial(engine_step, engine, labels, input_ids=inputs)


def sequence_step(library: Any, args: Namespace) -> Step:
    rank, ranks, model = dist.get_rank(), dist.get_world_size(), whole_model(args)
    ulysses = import_module(f"{library.__name__}.runtime.sequence_parallel.ulysses_sp")
    mpu = ulysses.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks, args.batch)
    wholes = *tokens_of(args), torch.arange(args.length).expand(args.batch, -1)
    inputs, labels, positions = (whole.chunk(ranks, 1)[rank].contiguous() for whole in wholes)
    engine = start_engine(library, args, model, {}, mpu)
    # The ranks' gradients are added up, so each backpropagates its share of the loss.
    return partial(engine_step, engine, labels, 1 / ranks, input_ids=inputs, position_ids=positions)


def expert_step(library: Any, args: Namespace) -> Step:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    inputs, labels = (whole.chunk(ranks)[rank] for whole in tokens_of(args))
    keys = {
        "train_micro_batch_size_per_gpu": len(inputs),
        "expert_parallel": {"enabled": True, "autoep_size": ranks},
    }
    engine = start_engine(library, args, whole_model(args), keys)
    return partial(engine_step, engine, labels, input_ids=inputs)


def pipeline_step(library: Any, args: Namespace) -> Step:
    pipe = import_module(f"{library.__name__}.pipe")
    layers = [pipe.LayerSpec(PipelineLayer, args, index) for index in range(args.layers + 2)]
    model = pipe.PipelineModule(
        layers, num_stages=dist.get_world_size(), loss_fn=loss_of, partition_method="uniform"
    )
    keys = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": args.batch}
    engine, (inputs, labels) = start_engine(library, args, model, keys), tokens_of(args)
    return lambda: engine.train_batch(zip(inputs.split(1), labels.split(1), strict=True))


# ---- Plain PyTorch -------------------------------------------------------------------------------


class Update:
    """Clipping and AdamW, for parameters that every rank has and for those that ranks divide."""

    def __init__(self, replicated: list[nn.Parameter], divided: list[nn.Parameter]) -> None:
        self._replicated, self._divided = replicated, divided
        groups = [{"params": group} for group in (replicated, divided) if group]
        self._optimizer = torch.optim.AdamW(groups, fused=True, **ADAMW)

    def __call__(self) -> None:
        replicated, divided = map(_local_gradients, (self._replicated, self._divided))
        squares = nn.utils.get_total_norm(divided).square()
        if divided:
            dist.all_reduce(squares)
        norm = (squares + nn.utils.get_total_norm(replicated).square()).sqrt()
        torch._foreach_mul_(replicated + divided, (MAX_NORM / (norm + 1e-6)).clamp(max=1))
        self._optimizer.step()
        self._optimizer.zero_grad()


def _local_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    gradients: list[Any] = [parameter.grad for parameter in parameters]
    return [each.to_local() if hasattr(each, "to_local") else each for each in gradients]


def plain_step(
    forward: Callable[[Tensor], Tensor], update: Update, args: Namespace, micro_batches: int = 1
) -> Step:
    batches = list(zip(*(whole.chunk(micro_batches) for whole in tokens_of(args)), strict=True))

    def step() -> Tensor:
        total = torch.zeros(())
        for inputs, labels in batches:
            loss = loss_of(forward(inputs), labels) / micro_batches
            loss.backward()
            total += loss.detach()
        update()
        return total

    return step


def single_step(args: Namespace) -> Step:
    if args.mode == "pp":
        layers = layers_of(args, range(args.layers + 2))
        return plain_step(layers, Update(list(layers.parameters()), []), args, args.batch)
    model = whole_model(args)
    return plain_step(lambda ids: model(ids).logits, Update(list(model.parameters()), []), args)


def torch_tensor_step(args: Namespace) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, parallel

    styles = {
        "self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "self_attn.o_proj": parallel.RowwiseParallel(),
        "mlp.gate_proj": parallel.ColwiseParallel(),
        "mlp.up_proj": parallel.ColwiseParallel(),
        "mlp.down_proj": parallel.RowwiseParallel(),
    }
    plan = {f"model.layers.*.{name}": style for name, style in styles.items()}
    plan["lm_head"] = parallel.ColwiseParallel(output_layouts=Replicate())  # as transformers' plan
    model = whole_model(args)
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    replicated = [each for each in model.parameters() if not isinstance(each, DTensor)]
    divided: list[Any] = [each for each in model.parameters() if isinstance(each, DTensor)]
    return plain_step(lambda ids: model(ids).logits, Update(replicated, divided), args)


def torch_pipeline_step(args: Namespace) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, ranks, (inputs, labels) = dist.get_rank(), dist.get_world_size(), tokens_of(args)
    layers = layers_of(args, torch.arange(args.layers + 2).tensor_split(ranks)[rank].tolist())
    stage = PipelineStage(layers, rank, ranks, torch.device("cpu"))
    schedule, update = Schedule1F1B(stage, args.batch, loss_of), Update([], [*layers.parameters()])

    def step() -> Tensor:
        losses: list[Tensor] = []
        if stage.is_last:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        else:
            schedule.step(*[inputs] * stage.is_first)
        update()
        return ranks * torch.stack(losses).mean() if losses else torch.zeros(())

    return step


LIBRARY_STEPS = {"tp": tensor_step, "sp": sequence_step, "ep": expert_step, "pp": pipeline_step}
TORCH_STEPS = {"tp": torch_tensor_step, "pp": torch_pipeline_step}
