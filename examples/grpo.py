"""Teach a language model to write glowing reviews, with GRPO. It needs `pip install transformers`.

    torchrun --nproc-per-node 2 examples/grpo.py

In each step, every rank has the model continue one prompt in several ways. A second model judges
how positive each review is, and the step makes those that beat their group's mean more likely.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import anyzero
from training import console_of, positive, zero_config

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = [
    "I thought the film was",
    "The acting in this movie is",
    "The food at this restaurant was",
    "To be honest, the book is",
    "Our stay at the hotel was",
    "After a week, I find this phone",
]


class Judge:
    """The reward: the probability that a classifier gives to its last label, here "positive"."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSequenceClassification.from_pretrained(name).to(device)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(texts, padding=True, return_tensors="pt").to(self.model.device)
        logits: torch.Tensor = self.model(**inputs).logits
        return logits.float().softmax(dim=-1)[:, -1]


def grpo_loss(
    engine: anyzero.Engine, tokens: torch.Tensor, start: int, eos: int, rewards: torch.Tensor
) -> torch.Tensor:
    """The loss of one group: rows of `tokens` that share a prompt, and differ from `start` on.

    Each group is used for one step only, so the ratio that GRPO would clip is always 1.
    """
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    completions = tokens[:, start:]
    logits = engine(tokens[:, :-1], use_cache=False).logits[:, start - 1 :]
    surprise = F.cross_entropy(logits.float().mT, completions, reduction="none")
    is_end = (completions == eos).int()
    is_sampled = is_end.cumsum(dim=1) == is_end  # all that follows the first end is padding
    return (advantages[:, None] * surprise)[is_sampled].mean()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--judge", default=JUDGE, help="a classifier, whose last label is rewarded")
    parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--group", type=int, default=8, help="reviews per rank and step")
    parser.add_argument("--length", type=positive, default=10, help="new tokens per review")
    parser.add_argument("--lr", type=float, default=3e-5)
    args = parser.parse_args()
    if args.group < 2:
        parser.error("--group must be at least 2, since GRPO compares a group's reviews.")
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)  # better to fail before training
    return args


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # With dropout off, the model that learns is the very one that wrote the reviews.
    model = AutoModelForCausalLM.from_pretrained(args.model).float().eval()
    config = zero_config(args.stage, args.group, args.lr) | {"gradient_clipping": 1.0}
    engine, *_ = anyzero.initialize(model=model, config=config)
    judge = Judge(args.judge, engine.device)
    console = console_of(engine)

    random.seed(engine.global_rank)  # so that the ranks write different reviews
    torch.manual_seed(engine.global_rank)
    history = []
    for step in range(1, args.steps + 1):
        prompt = tokenizer(random.choice(PROMPTS), return_tensors="pt").to(engine.device)
        tokens = model.generate(  # at stage 3 too: it gathers the weights by itself
            **prompt,
            do_sample=True,
            top_k=0,
            num_return_sequences=args.group,
            max_new_tokens=args.length,
            pad_token_id=tokenizer.eos_token_id,
        )
        reviews = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        rewards = judge(reviews)

        start = prompt.input_ids.shape[1]
        engine.backward(grpo_loss(engine, tokens, start, tokenizer.eos_token_id, rewards))
        engine.step()

        mean = rewards.mean() / engine.world_size
        anyzero.comm.all_reduce(mean)
        history.append(mean.item())
        console.print(f"step {step:3}  reward {history[-1]:.2f}  {reviews[0]!r}", soft_wrap=True)

    fifth = max(1, args.steps // 5)
    console.print(
        f"Reward: {fmean(history[:fifth]):.2f} over the first fifth of the steps, "
        f"{fmean(history[-fifth:]):.2f} over the last."
    )
    if args.output:
        with anyzero.zero.GatheredParameters(model.parameters()):
            if engine.global_rank == 0:
                model.save_pretrained(args.output)
                tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
