"""Fine-tune a Hugging Face language model on a text file. It needs `pip install transformers`.

    torchrun --nproc-per-node 2 examples/finetune.py --model distilbert/distilgpt2 --text FILE

Under plain `python` it runs as one rank.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyzero
from training import console_of, memory_table, positive, train, zero_config

SAMPLE_TOKENS = 40


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch", type=positive, default=2, help="windows per rank and step")
    parser.add_argument("--length", type=positive, default=64, help="tokens per window")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model).float().train()
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)  # better to fail before training
    except UnicodeDecodeError:
        parser.error(f"{args.text} is not UTF-8 text. Save it as UTF-8.")
    except OSError as error:
        parser.error(str(error))
    corpus = torch.tensor(tokenizer(text, verbose=False).input_ids)
    length = min(
        args.length, len(corpus), getattr(model.config, "max_position_embeddings", 1 << 30)
    )
    if length < 2:
        parser.error(f"{args.text} is too short to train on, or --length is.")

    parameters = model.num_parameters()
    engine, *_ = anyzero.initialize(
        model=model, config=zero_config(args.stage, args.batch, args.lr)
    )
    console = console_of(engine)
    console.print(
        f"Tuning {parameters:,} parameters on {len(corpus):,} tokens: "
        f"stage {args.stage}, {engine.world_size} {engine.device.type} rank(s), {model.dtype}."
    )
    train(engine, lambda tokens: engine(tokens, labels=tokens).loss, corpus, length, args.steps)
    console.print(memory_table(engine, parameters))

    # Inside this block the weights are whole, so rank 0 can use the model by itself.
    with anyzero.zero.GatheredParameters(model.parameters()):
        if engine.global_rank == 0:
            prompt = corpus[None, :8].to(engine.device)
            tokens = model.eval().generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=SAMPLE_TOKENS,
                do_sample=True,
                pad_token_id=tokenizer.eos_token_id,
            )
            console.print(tokenizer.decode(tokens[0]))
            if args.output:
                model.save_pretrained(args.output)
                tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
