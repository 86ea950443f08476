"""DeepSpeed-Chat's three steps, from its own scripts in the folder that `DEEPSPEED_CHAT` names."""

import os
import re
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.clients.frameworks import environments, tiny
from tests.clients.frameworks.environments import flags

NAME = "deepspeed-chat"
SCRIPTS = {
    1: "step1_supervised_finetuning",
    2: "step2_reward_model_finetuning",
    3: "step3_rlhf_finetuning",
}
# One batch is all of the data, so its order does not matter, and an epoch is a step.
SAMPLES, STEPS, LR = tiny.sums(4), 8, 1e-3
EMBEDDING, MATRIX = "decoder.embed_tokens.weight", "decoder.layers.1.fc1.weight"

pytestmark = pytest.mark.frameworks
each_stage = pytest.mark.parametrize("stage", [2, 3])
each_kind = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture(scope="module")
def source():
    environments.require(NAME)
    folder = Path(os.environ.get("DEEPSPEED_CHAT", "")).resolve()
    if not (folder / "dschat").is_dir():
        pytest.skip("DEEPSPEED_CHAT does not name DeepSpeedExamples/applications/DeepSpeed-Chat")
    return folder


@pytest.fixture(scope="module")
def base(source, tmp_path_factory):
    """Its matrices are larger than the 10,000 values up to which the scripts keep them whole."""
    sizes = {"hidden_size": 128, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 32, "dropout": 0.0}
    return tiny.save_model(tmp_path_factory.mktemp("opt"), "opt", "GPT2Tokenizer", **sizes)


@pytest.fixture(scope="module")
def data(source, tmp_path_factory):
    """The scripts choose a reader by the path's name."""
    folder = tmp_path_factory.mktemp("data")
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in SAMPLES]
    program = (
        f"import datasets; rows = datasets.Dataset.from_list({rows}); "
        "datasets.DatasetDict(train=rows, test=rows).save_to_disk('Dahoas/rm-static')"
    )
    environments.run(NAME, ["python", "-c", program], folder)
    return folder / "Dahoas/rm-static"


@pytest.fixture(scope="module")
def train(source, base, data, tmp_path_factory):
    """Run one step's script, once. It gives the folder that it saved to, and what it printed."""

    @cache
    def train(step, stage, lora):
        folder = tmp_path_factory.mktemp(f"step{step}-stage{stage}-{'lora' if lora else 'full'}")
        options = {
            "data_path": data,
            "data_split": ",".join(str(int(step == each)) for each in SCRIPTS),
            "data_output_path": folder / "data",
            "output_dir": folder / "model",
            "num_train_epochs": STEPS,
            "lr_scheduler_type": "constant",
            "seed": 1,
            **(tuning(step, stage, lora) if step < 3 else reinforcing(stage, lora)),
        }
        launch = "anyzero as-deepspeed deepspeed --num_gpus 2 --master_port {port}".split()
        command = [*launch, source / "training" / SCRIPTS[step] / "main.py", *flags(**options)]
        output = environments.run(NAME, command, folder, PYTHONPATH=str(source))
        assert "AnyzeroWarning" not in output
        return folder / "model", output

    def tuning(step, stage, lora):
        adapters = {"lora_dim": 8, "lora_learning_rate": 2e-2, "only_optimize_lora": None}
        return {
            "model_name_or_path": base,
            "zero_stage": stage,
            "dtype": "bf16",
            "learning_rate": LR,
            "max_seq_len": 18,
            "per_device_train_batch_size": 1,
            "per_device_eval_batch_size": 2,
            "gradient_accumulation_steps": 2,
            **({"num_padding_at_beginning": 0} if step == 2 else {}),
            **(adapters if lora else {}),
            # With it, step 2's script leaves its adapters without gradients.
            **({"gradient_checkpointing": None} if lora and step == 1 else {}),
        }

    def reinforcing(stage, lora):
        """In fp16, since bf16 has too few digits for a moving average of so few steps."""
        roles = {"zero_stage": stage, "learning_rate": LR}
        if lora:
            roles |= {"lora_dim": 8, "lora_learning_rate": 1e-2, "gradient_checkpointing": None}
        return {
            "actor_model_name_or_path": train(1, 3, lora)[0],
            "critic_model_name_or_path": train(2, 3, lora)[0],
            **{f"{who}_{key}": roles[key] for who in ("actor", "critic") for key in roles},
            "dtype": "fp16",
            "num_train_epochs": 2 * STEPS,  # the first are skipped, while the loss scale falls
            "num_padding_at_beginning": 0,
            "max_prompt_seq_len": 6,
            "max_answer_seq_len": 5,
            "per_device_generation_batch_size": 2,
            "per_device_training_batch_size": 2,
            "enable_ema": None,
            "enable_hybrid_engine": None,
        }

    return train


def tokens_of(base, answer):
    from transformers import AutoTokenizer

    texts = [row[0] + row[answer] + tiny.END for row in SAMPLES]
    return AutoTokenizer.from_pretrained(base)(texts, return_tensors="pt").input_ids


def load(folder):
    """The saved language model, none of whose weights may be missing."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_scorer(folder, base):
    """The saved reward model, as its transformer and its head's weights."""
    state = {k: v.float() for k, v in torch.load(folder / "pytorch_model.bin").items()}
    head, body = state.pop("v_head.weight"), load(base).model
    body.load_state_dict({key.removeprefix("rwtransformer."): state[key] for key in state})
    return body, head


def printed(label, output):
    return [float(number) for number in re.findall(rf"{label} ?: ([-+.e\d]+|nan|inf)", output)]


@each_stage
def test_fine_tuning_matches_plain_pytorch(train, base, stage):
    folder, output = train(1, stage, False)
    model, ids, losses = load(base), tokens_of(base, 1), []
    optimizer = torch.optim.Adam(model.parameters(), LR, betas=(0.9, 0.95))
    for _ in range(STEPS):
        (loss := model(ids, labels=ids).loss).backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert printed(", loss", output)[:STEPS] == pytest.approx(losses, rel=0.01)
    saved, start, end = (each.state_dict() for each in (load(folder), load(base), model))
    assert tiny.distance(saved, end) < 0.15 * tiny.distance(start, end)


@each_stage
def test_adapters_are_merged_into_the_saved_model(train, base, stage):
    folder, output = train(1, stage, True)
    first, *_, last = printed(", loss", output)
    ids = tokens_of(base, 1)
    assert last < first - 0.5
    assert load(folder)(ids, labels=ids).loss.item() == pytest.approx(last, rel=0.01)


@each_stage
@each_kind
def test_the_saved_reward_model_gives_the_last_scores(train, base, stage, lora):
    folder, output = train(2, stage, lora)
    body, head = load_scorer(folder, base)
    # A sequence's score is that of its last token but for the end.
    good, bad = ((body(tokens_of(base, i))[0][:, -2] @ head.T).mean().item() for i in (1, 2))
    assert good > bad + 1
    assert printed(r"\(higher is better\)", output)[-2] == pytest.approx(good, abs=0.1)
    assert printed(r"\(lower is better\)", output)[-1] == pytest.approx(bad, abs=0.1)


@each_stage
@each_kind
def test_reinforcement_saves_the_trained_models(train, base, stage, lora):
    folder, _ = train(3, stage, lora)
    start = load(train(1, 3, lora)[0]).model.state_dict()
    actor, average = (load(folder / name).model.state_dict() for name in ("actor", "actor_ema"))
    critic, scorer = (
        load_scorer(each, base)[0].state_dict()
        for each in (folder / "critic", train(2, 3, lora)[0])
    )
    for name in (EMBEDDING, MATRIX):
        assert 1e-3 < (actor[name] - start[name]).abs().max() < 0.1
        assert 1e-3 < (critic[name] - scorer[name]).abs().max() < 0.1
    # The average has adapters of its own, from another random start.
    for name in [EMBEDDING] if lora else [EMBEDDING, MATRIX]:
        moved, followed = ((each[name] - start[name]).flatten() for each in (actor, average))
        assert torch.cosine_similarity(moved, followed, dim=0) > 0.7
        assert 0.02 < followed.norm() / moved.norm() < 0.15


def test_reinforcement_is_the_same_at_both_stages(train):
    (second, said), (third, also_said) = (train(3, stage, False) for stage in (2, 3))
    for label in ("Actor Loss", "Critic Loss", "Average reward score"):
        assert len(printed(label, said)) == 2 * STEPS
        assert printed(label, also_said) == pytest.approx(printed(label, said), rel=0.02, abs=0.02)
    start = load(train(1, 3, False)[0]).state_dict()
    for name in ("actor", "actor_ema"):
        expected, found = (load(folder / name).state_dict() for folder in (second, third))
        assert tiny.distance(found, expected) < 0.05 * tiny.distance(start, expected)
