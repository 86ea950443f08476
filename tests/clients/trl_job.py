"""TRL's trainers, used as its manual says, on tiny models and data that are made here."""

import os
import random
import signal
import warnings

import torch
import torch.distributed as dist
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import anyzero
from anyzero.errors import AnyzeroWarning
from tests.clients.support import BATCH, RANKS
from tests.clients.trainer_job import AUTO, ON_HOST, STAGE_2, STAGE_3
from tests.clients.trl_recipes import KILL_AFTER, OPTIONS, SAVE_EVERY, STEPS, TRAINERS

WORDS = "a b c d e f g h i".split()  # few, so that completions end at different lengths
CLASSES = {x: (getattr(trl, f"{x}Trainer"), getattr(trl, f"{x}Config")) for x in TRAINERS}
# Under "auto", the reference model is left the default threshold, and none of it would be sharded.
STAGES = {2: STAGE_2, 3: STAGE_3 | {"stage3_param_persistence_threshold": 100}}
OFFLOADS = {
    2: {"offload_optimizer": ON_HOST},
    3: {"offload_optimizer": ON_HOST, "offload_param": ON_HOST},
}

get_checkpoint_conversion_mapping("llama")  # a slow table, built once for all the ranks that fork


# ---- Inputs --------------------------------------------------------------------------------------


def write_inputs(folder):
    """The models and the data, once for all runs."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )

    def save(model, name):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    def config(**options):
        # 8-bit Adam keeps 32 bits for a tensor of under 4,096 values.
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
        return LlamaConfig(
            vocab_size=len(vocabulary), num_hidden_layers=2, **sizes, **tokens, **options
        )

    torch.manual_seed(0)
    save(LlamaForCausalLM(config(initializer_range=0.1)), "untied")
    save(LlamaForCausalLM(config(tie_word_embeddings=True)), "tied")
    save(LlamaForSequenceClassification(config(num_labels=1)), "judge")
    base = LlamaForCausalLM.from_pretrained(folder / "untied")
    save(get_peft_model(base, lora("CAUSAL_LM", init_lora_weights=False)), "adapter")
    for trainer in TRAINERS:
        rows = [example(trainer, random.Random(seed)) for seed in range(STEPS * BATCH)]
        (folder / trainer).mkdir()
        Dataset.from_list(rows).to_json(folder / trainer / "train.jsonl")


def example(trainer, generator):
    def text():
        return "".join(f" {x}" for x in generator.choices(WORDS, k=generator.randint(2, 6)))

    if trainer in ("GRPO", "RLOO"):
        return {"prompt": text() + " "}
    if trainer in ("DPO", "Reward"):
        return {"prompt": text(), "chosen": text(), "rejected": text()}
    label = {"label": generator.random() < 0.5} if trainer == "KTO" else {}
    return {"prompt": text(), "completion": " a a" + text(), **label}


def lora(task, **options):
    return LoraConfig(task_type=task, r=4, target_modules="all-linear", **options)


# ---- On each rank --------------------------------------------------------------------------------


class Scorer:
    """A reward function that keeps what it was shown."""

    def __init__(self):
        self.batches = []

    def __call__(self, completion_ids, **_):
        self.batches.append(completion_ids)
        return [sum(ids) / len(ids) for ids in completion_ids]


class StepCounter(TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1


class Kill(TrainerCallback):
    """Kills all ranks in mid-accumulation, a step after the first checkpoint."""

    def on_train_begin(self, args, state, control, **_):
        self.pids = [None] * RANKS
        dist.all_gather_object(self.pids, os.getpid())

    def on_substep_end(self, args, state, control, **_):
        if state.global_step == KILL_AFTER and state.is_world_process_zero:
            for pid in self.pids[1:]:  # so that none sees another die, and raises
                os.kill(pid, signal.SIGSTOP)
            for pid in reversed(self.pids):
                os.kill(pid, signal.SIGKILL)


def new_trainer(inputs, folder, recipe, stage, scorer):
    trainer_class, config_class = CLASSES[recipe.trainer]
    options = OPTIONS | {"bf16": False, "eval_strategy": "steps", "eval_steps": SAVE_EVERY}
    if stage:
        offload = OFFLOADS[stage] if recipe.offloaded else {}
        options["deepspeed"] = AUTO | {"zero_optimization": STAGES[stage] | offload}
    arguments = {}
    if recipe.trainer in ("GRPO", "RLOO"):
        options |= {"num_generations": 4, "max_completion_length": 16}
        judges = [str(inputs / "judge")] if recipe.reward_model else []
        arguments["reward_funcs"] = [scorer, *judges]
    if recipe.lora:
        arguments["peft_config"] = lora("SEQ_CLS" if recipe.trainer == "Reward" else "CAUSAL_LM")
    if recipe.quantised:
        dtype = torch.bfloat16 if recipe.options.get("bf16") else torch.float32
        arguments["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    config = config_class(str(folder), **options | recipe.options)  # before any model loads
    model = str(inputs / recipe.model)
    if recipe.model == "adapter":
        model = AutoPeftModelForCausalLM.from_pretrained(model, is_trainable=True)
    file = inputs / recipe.trainer / "train.jsonl"
    data = Dataset.from_json(str(file), cache_dir=str(folder / "cache"))
    trainer = trainer_class(
        model, args=config, train_dataset=data, eval_dataset=data.select(range(4)), **arguments
    )
    trainer.remove_callback(PrinterCallback)
    if recipe.quantised and stage is None:
        # On such a CPU, an evaluation repacks bitsandbytes' weights, and later gradients are wrong.
        for module in trainer.model.modules():
            module.support_avx512bf16_for_cpu = False
    return trainer


def sharded_share(model):
    sizes = [(p.numel(), getattr(p, "ds_numel", p.numel())) for p in model.parameters()]
    return 1 - sum(held for held, _ in sizes) / sum(whole for _, whole in sizes)


def train(inputs, folder, recipe, stage, event):
    """A stage of `None` is DDP. The event is "kill", "resume" or `None`."""
    scorer, counter = Scorer(), StepCounter()
    with warnings.catch_warnings(record=True) as caught:
        trainer = new_trainer(inputs, folder, recipe, stage, scorer)
        if stage is None:
            trainer.save_model(folder / "untrained")
        trainer.add_callback(counter)
        if event == "kill":
            trainer.add_callback(Kill())
        trainer.train(resume_from_checkpoint=event == "resume")
        trainer.save_model(folder / "trained")
    if stage is None:
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    else:
        assert isinstance(trainer.model_wrapped, anyzero.Engine)
        assert trainer.model_wrapped.zero_optimization_stage() == stage
    for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
        assert (sharded_share(model) > 0.9) == (stage == 3)
    return {
        "log": trainer.state.log_history,
        "steps": counter.steps,
        "model_hash": getattr(trainer, "_precompute_model_hash", None),
        "completions": scorer.batches,
        "warnings": [str(w.message) for w in caught if w.category is AnyzeroWarning],
    }
