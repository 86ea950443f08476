"""A small model that generates, and ways to watch it do so."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

from anyzero.zero import GatheredParameters
from anyzero.zero.transport import Transport
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw


class Writer(LanguageModel):
    @torch.no_grad()
    def generate(self, tokens, count, synced=False, after_each=lambda: None):
        """The greedy tokens and their scores. `synced` is transformers' `synced_gpus`."""
        scores = []
        while self._goes_on(len(scores) < count, synced, tokens.device):
            latest = self(tokens, for_next_token=True)
            if len(scores) < count:
                scores.append(latest)
                tokens = torch.cat([tokens, latest.argmax(-1, keepdim=True)], 1)
            after_each()
        return tokens.cpu(), torch.stack(scores).cpu()

    def forward(self, tokens, for_next_token=False):
        if for_next_token:
            return self.logits(self.body(self.embed(tokens).mean(1)))
        return super().forward(tokens)

    def _goes_on(self, wants_more, synced, device):
        if not synced:
            return wants_more
        dist.all_reduce(wanting := torch.tensor([float(wants_more)]))
        return bool(wanting.item())


BLOCK_BYTES = 6656  # with its padding
PART_OF_THE_MODEL = 5 * BLOCK_BYTES + 100


def recipe_with(budget=None, config=None, **keys):
    zero = Recipe().config(3)["zero_optimization"] | {"generation_gathered_bytes": budget} | keys
    extra = {"zero_optimization": zero} | (config or {})
    return Recipe(model=Writer, optimizer=adamw, accumulation=2, steps=2, extra_config=extra)


def prompt_on(device):
    return tokens_for(9, 0, dist.get_rank()).to(device)


def plain_copy(engine):
    """Collective."""
    plain = Writer()
    with GatheredParameters(engine.parameters()):
        plain.load_state_dict(engine.module.state_dict())
    return plain


def assert_generates_as(plain, engine, count=3, **options):
    found = engine.generate(prompt_on(engine.device), count, **options)
    torch.testing.assert_close(found, plain.generate(prompt_on("cpu"), count))


@contextmanager
def counting_gathers():
    counts, gather = Counter(), Transport.gather

    def count_and_gather(transport, name, *args):
        counts[name] += "budgets" not in name
        return gather(transport, name, *args)

    with patch.object(Transport, "gather", count_and_gather):
        yield counts


def times(counts):
    """How often each unit was gathered, the least first."""
    return sorted(filter(None, counts.values()))
