"""Train one recipe under anyzero and in plain PyTorch, and compare the two."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import anyzero
from anyzero.utils import safe_get_full_fp32_param
from tests.support.models import LanguageModel, tokens_for


def by_decay(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() <= 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def sgd(model):
    return torch.optim.SGD(by_decay(model), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(model):
    # With eps as large as the gradients, Adam does not hide a wrongly scaled one.
    return torch.optim.AdamW(by_decay(model), lr=0.01, eps=1e-2, weight_decay=0.1)


@dataclass(frozen=True)
class Recipe:
    model: Callable = LanguageModel
    optimizer: Callable = sgd
    scheduler: Callable | None = None
    bf16: bool = False
    accumulation: int = 1
    clipping: float = 0.0
    steps: int = 3
    batch: Callable = tokens_for
    persistence: int = 0
    extra_config: dict = field(default_factory=dict)
    """If it has an optimizer, `optimizer` serves only the reference."""

    def config(self, stage):
        return {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clipping,
            "bf16": {"enabled": self.bf16},
            "zero_optimization": {
                "stage": stage,
                "stage3_param_persistence_threshold": self.persistence,
            },
            **self.extra_config,
        }

    def new_model(self, seed=0):
        torch.manual_seed(seed)
        return self.model()

    def new_engine(self, stage):
        # Only rank 0 starts from the reference's weights, so the others must be given them.
        model = self.new_model(seed=torch.distributed.get_rank())
        optimizer = None if "optimizer" in self.extra_config else self.optimizer(model)
        return anyzero.initialize(
            model=model, optimizer=optimizer, lr_scheduler=self.scheduler, config=self.config(stage)
        )[0]


def run_steps(engine, steps, batch=tokens_for):
    norms = []
    for step in steps:
        for micro_step in range(engine.gradient_accumulation_steps()):
            tokens = batch(step, micro_step, engine.global_rank).to(engine.device)
            engine.backward(engine(tokens))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return norms


def weights_of(engine):
    return {n: safe_get_full_fp32_param(p).cpu() for n, p in engine.module.named_parameters()}


def train(recipe, stage):
    engine = recipe.new_engine(stage)
    norms = run_steps(engine, range(recipe.steps), recipe.batch)
    assert engine.global_steps == recipe.steps
    weights = weights_of(engine)
    engine.destroy()
    return weights, norms


def train_each(recipe, stages):
    return [train(recipe, stage) for stage in stages]


def train_reference(recipe, ranks):
    """Each rank's micro-batches in turn, gradients averaged, clipped and stepped."""
    masters = recipe.new_model()
    optimizer = recipe.optimizer(masters)
    scheduler = recipe.scheduler and recipe.scheduler(optimizer)
    norms = []
    for step in range(recipe.steps):
        model = copy.deepcopy(masters)
        for parameter in model.parameters() if recipe.bf16 else ():
            parameter.data = parameter.data.bfloat16()
        for micro_step in range(recipe.accumulation):
            for rank in range(ranks):
                if (loss := model(recipe.batch(step, micro_step, rank))).requires_grad:
                    loss.backward()
                for master, parameter in zip(masters.parameters(), model.parameters(), strict=True):
                    if parameter.grad is not None:
                        share = parameter.grad.to(master.dtype) / (ranks * recipe.accumulation)
                        master.grad = share if master.grad is None else master.grad + share
                model.zero_grad()
        norm = torch.nn.utils.clip_grad_norm_(masters.parameters(), recipe.clipping or float("inf"))
        norms.append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return {name: p.detach() for name, p in masters.named_parameters()}, norms


def assert_matches_reference(recipe, results):
    """`results` has, for each rank, what `train_each` returned."""
    expected, expected_norms = train_reference(recipe, ranks=len(results))
    start = dict(recipe.new_model().named_parameters())
    tolerance = 5e-2 if recipe.bf16 else 2e-4
    for run, on_each_rank in enumerate(zip(*results, strict=True)):
        weights, norms = on_each_rank[0]
        error, moved = _distance(weights, expected), _distance(start, expected)
        assert error < tolerance * moved, f"run {run} is off by {error / moved:.2g} of the distance"
        torch.testing.assert_close(norms, expected_norms, rtol=tolerance, atol=0)
        for other_weights, other_norms in on_each_rank[1:]:
            assert _distance(other_weights, weights) == 0
            assert other_norms == norms


def _distance(first, second):
    assert first.keys() == second.keys()
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()
