"""A small language model, and sentences of many lengths."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH = 17, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, attention_mask, position_ids=None):
        scores = self.query(hidden) @ hidden.mT + attention_mask[:, 0]
        return (hidden + scores.softmax(-1) @ self.value(hidden).tanh(),)


class TinyForCausalLM(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.recomputes = recomputes

    def forward(self, input_ids, labels, curriculum_seqlen=None, call=None, **unused):
        input_ids, labels = input_ids[:, :curriculum_seqlen], labels[:, :curriculum_seqlen]
        hidden, length = self.embedding(input_ids), input_ids.shape[1]
        mask = torch.full((1, 1, length, length), -1e9).triu(1)
        positions = torch.arange(length)[None]
        for index, block in enumerate(self.blocks):
            if call:
                hidden = call(index, block, hidden)
            elif self.recomputes:
                (hidden,) = checkpoint(block, hidden, mask, positions, use_reentrant=False)
            else:
                (hidden,) = block(hidden, attention_mask=mask, position_ids=positions)
        logits = self.head(hidden)[:, :-1]
        return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def sentences(count, lengths=(4, 40), has_prompts=True):
    """A prompt's tokens have no labels."""
    generator, made = torch.Generator().manual_seed(2), []
    for number, length in enumerate(torch.randint(*lengths, (count,), generator=generator)):
        tokens = torch.randint(VOCABULARY, (int(length),), generator=generator)
        labels = tokens.clone()
        labels[: number % 3 * has_prompts] = -100
        made.append({"input_ids": tokens, "labels": labels, "number": number})
    return made


def mean_over_tokens(model, samples, **options):
    """Each sample runs alone, so there is no padding."""
    counts = [int((each["labels"][1:] != -100).sum()) for each in samples]
    losses = [model(each["input_ids"][None], each["labels"][None], **options) for each in samples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
