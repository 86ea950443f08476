"""Exports and `named_weights`, against what transformers and peft themselves save and compute."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import anyzero
from anyzero.checkpoint.export import lazy, merging
from anyzero.checkpoint.format import manifest
from anyzero.errors import AnyzeroWarning, CheckpointError
from anyzero.serving import named_weights
from anyzero.utils import zero_to_fp32
from tests.cli.commands import invoke
from tests.support.live_bytes import LiveBytes
from tests.support.ranks import run_ranks

TOKENS = torch.randint(3, 37, (2, 7), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 37, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MLP = {"intermediate_size": 41, "num_key_value_heads": 2}
BASES = {
    "llama": MLP | {"tie_word_embeddings": True, "attention_bias": True},
    "olmo": MLP,
    "gpt2": {"n_positions": 8},
    "mixtral": MLP | {"num_local_experts": 4, "experts_implementation": "eager"},
}
PROJECTIONS = ["q_proj", "v_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
FULL = {"tied": "llama", "experts": "mixtral", "fused": "olmo"}
LORA = {
    "lora": ("llama", {"target_modules": PROJECTIONS, "alpha_pattern": {"v_proj": 3}}),
    "biases": ("llama", {"target_modules": ["q_proj"], "lora_bias": True, "bias": "all"}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "o_proj"], "use_rslora": True}),
    "copies": ("llama", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "dora": ("llama", {"target_modules": PROJECTIONS, "use_dora": True}),
    "transposed dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "lora beside fused": ("olmo", {"target_modules": ["o_proj"]}),
    "lora on experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}
CASES = [*FULL, *LORA]


def fuse_on_the_hub():
    """As some models' files do, give OLMo's one tensor for what are two in memory."""
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    halves = WeightConverter("kv_proj.weight", ["k_proj.weight", "v_proj.weight"], [Chunk(dim=0)])
    register_checkpoint_conversion_mapping("olmo", [halves], overwrite=True)


def load(folder, **options):
    from transformers import AutoModelForCausalLM

    model, problems = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager", **options
    )
    assert not any(problems.values())
    return model


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    settings = {"r": 2, "lora_alpha": 5, "init_lora_weights": False} | settings
    return get_peft_model(model, LoraConfig(**settings))


def new_model(root, case):
    if case in FULL:
        return load(root / FULL[case])
    return with_lora(load(root / LORA[case][0]), **LORA[case][1])


def optimizer_for(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


def engine_for(model):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 40}
    config = {"train_batch_size": 4, "gradient_clipping": 0, "zero_optimization": zero}
    return anyzero.initialize(model=model, optimizer=optimizer_for(model), config=config)[0]


def taken(model):
    with named_weights(model) as weights:
        return dict(weights)


class Scorer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.config = body, body.config


def train_each(root):
    from peft import IA3Config, LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    fuse_on_the_hub()
    served, peaks = {}, {}
    for case in CASES:
        model = new_model(root, case)
        model.generation_config.max_new_tokens = 11
        unit = max(
            sum(p.nbytes for p in layer.parameters())
            for layer in model.modules()
            if type(layer).__name__.endswith(("DecoderLayer", "GPT2Block"))
        )
        engine = engine_for(model).eval()
        engine.backward(engine(TOKENS, labels=TOKENS).loss)
        engine.step()
        engine.save_checkpoint(root / case, "whole")
        engine.save_checkpoint(root / case, "lean", exclude_frozen_parameters=True)
        served[case] = taken(engine)
        with LiveBytes() as counted, named_weights(engine) as weights:
            for _ in weights:
                pass
        peaks[case] = counted.peak / unit

    llama, lora = partial(load, root / "llama"), LORA["lora"][1]
    two = with_lora(llama(), **lora)
    two.add_adapter("other", LoraConfig(r=3, target_modules=["up_proj"], init_lora_weights=False))
    two.base_model.set_adapter(["default", "other"])
    frozen = llama()
    frozen.model.layers[0].requires_grad_(False)
    ia3 = IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    resized = llama()
    resized.resize_token_embeddings(40, mean_resizing=False)
    others = {
        "tokens": with_lora(llama(), **lora, trainable_token_indices=TOKENS[0, :2].tolist()),
        "resized": with_lora(resized, **lora),
        "two": two,
        "frozen": frozen,
        "lora on fused": with_lora(load(root / "olmo"), target_modules=["k_proj"]),
        "ia3": get_peft_model(llama(), ia3),
        "pissa": with_lora(llama(), **lora, init_lora_weights="pissa"),
        "wrapped": Scorer(llama()),
        "classifier": AutoModelForSequenceClassification.from_pretrained(root / "llama"),
    }
    compared = ("two", "classifier", "tokens", "resized")
    logits = {name: others[name](TOKENS).logits.detach() for name in compared}
    for name, model in others.items():
        engine = engine_for(model)
        engine.save_checkpoint(root / name, exclude_frozen_parameters=name != "resized")
        if name == "two":
            served["two"] = taken(engine)
            with model.disable_adapter():
                served["disabled"] = taken(engine)
        if name == "ia3":
            with pytest.raises(CheckpointError, match=r"cannot be merged.*ia3"):
                taken(engine)
    return served, peaks, logits


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    fuse_on_the_hub()
    root = tmp_path_factory.mktemp("runs")
    torch.manual_seed(0)
    for kind, settings in BASES.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings))
        # GPT-2's own files have no head, and so no prefix.
        model = model.transformer if kind == "gpt2" else model
        model.save_pretrained(root / kind, max_shard_size="100kB")
    (served, peaks, logits), _ = run_ranks(2, train_each, root, timeout=600)
    return SimpleNamespace(root=root, served=served, peaks=peaks, logits=logits)


@pytest.fixture(autouse=True)
def small_chunks():
    with patch.object(lazy, "CHUNK_BYTES", 1000), patch.object(merging, "_BLOCK", 100):
        yield


def trained_plainly(root, case):
    model = new_model(root, case).eval()
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer_for(model).step()
    return model


def export(checkpoint, out, *flags):
    done = invoke("export", checkpoint, out, *flags)
    assert done.exit_code == 0 and "Warning" not in done.output, done.output
    return out


def refusal(checkpoint, out, *flags):
    before = sorted(out.glob("*"))
    done = invoke("export", checkpoint, out, *flags)
    assert done.exit_code == 1 and sorted(out.glob("*")) == before, done.output
    return done.output


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def document(file):
    return json.loads(file.read_text())


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_same_logits(found, expected):
    assert_close(found.eval()(TOKENS).logits, expected(TOKENS).logits)


def undescribed(source, copy):
    """The checkpoint as release 0.1.0 wrote it."""
    for file in shutil.copytree(source, copy).glob(f"*/{manifest.NAME}"):
        described = manifest.read(file.parent)
        assert described.pretrained
        file.write_bytes(manifest.dump(described.model_copy(update={"pretrained": None})))
    return copy


@pytest.mark.parametrize("case", FULL)
def test_a_model_is_exported_as_save_pretrained_writes_it(run, case, tmp_path):
    reference = trained_plainly(run.root, case)
    reference.generation_config.max_new_tokens = 11
    reference.save_pretrained(expected := tmp_path / "expected")
    out = export(run.root / case, tmp_path / "out", "--max-shard-size=50kB")
    assert_close(tensors_in(out), tensors_in(expected))
    assert tensors_in(out).keys() != reference.state_dict().keys()
    for name in ("config.json", "generation_config.json"):
        assert document(out / name) == document(expected / name)
    assert_same_logits(load(out), reference)
    older = export(undescribed(run.root / case, tmp_path / "older"), tmp_path / "older out")
    assert_close(tensors_in(older), tensors_in(expected))
    assert (older / "generation_config.json").exists()


@pytest.mark.parametrize("case", LORA)
def test_an_adapter_is_exported_as_peft_writes_it(run, case, tmp_path):
    from peft import PeftModel

    reference = trained_plainly(run.root, case)
    reference.save_pretrained(expected := tmp_path / "expected")
    out = export(run.root / case, tmp_path / "whole", "--tag=whole")
    assert_close(tensors_in(out), tensors_in(expected))
    configs = [document(folder / "adapter_config.json") for folder in (out, expected)]
    for config in configs:  # peft keeps these as sets
        config |= {key: set(config[key] or ()) for key in ("target_modules", "target_parameters")}
    assert configs[0] == configs[1]
    out = export(run.root / case, tmp_path / "lean")
    assert {f.name for f in out.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    assert_same_logits(PeftModel.from_pretrained(load(run.root / LORA[case][0]), out), reference)


@pytest.mark.parametrize("case", LORA)
def test_a_merged_model_computes_what_the_adapted_one_does(run, case, tmp_path):
    reference = trained_plainly(run.root, case)
    whole = export(run.root / case, tmp_path / "whole", "--merge", "--tag=whole")
    assert_same_logits(load(whole), reference)
    is_tied = case in ("lora", "biases", "dora", "transposed dora")
    assert document(whole / "config.json")["tie_word_embeddings"] == is_tied
    assert_close(
        tensors_in(export(run.root / case, tmp_path / "lean", "--merge")), tensors_in(whole)
    )
    if case != "lora on experts":
        older = undescribed(run.root / case, tmp_path / "older")
        reference.peft_config["default"].save_pretrained(older)
        assert_same_logits(load(export(older, tmp_path / "older out", "--merge")), reference)


@pytest.mark.parametrize("case", CASES)
def test_a_server_gets_the_exports_tensors_in_two_units_of_memory(run, case, tmp_path):
    out = export(run.root / case, tmp_path, *["--merge"] * (case in LORA))
    assert_close(run.served[case], tensors_in(out))
    assert 0.1 < run.peaks[case] <= 2


@pytest.mark.parametrize("case", ["experts", "dora", "lora on experts"])
def test_an_export_holds_no_whole_layer_in_memory(run, case, tmp_path):
    with LiveBytes() as counted:
        out = export(run.root / case, tmp_path, "--dtype=bf16", *["--merge"] * (case in LORA))
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {torch.bfloat16}
    layer = sum(t.nbytes for name, t in run.served[case].items() if ".layers.0." in name)
    assert 0 < counted.peak - manifest.CHUNK_BYTES < layer / 2  # the reader has a chunk's buffer


def test_what_is_merged_is_what_forward_applies(run, tmp_path):
    out = export(run.root / "two", tmp_path / "both", "--merge")
    assert_close(load(out)(TOKENS).logits, run.logits["two"])
    assert_close(run.served["two"], tensors_in(out))
    assert_close(run.served["disabled"], tensors_in(run.root / "llama"))
    assert "default, other. Choose one of them with --adapter" in refusal(
        run.root / "two", tmp_path
    )
    other = export(run.root / "two", tmp_path / "other", "--adapter=other")
    assert {name.split(".")[-3] for name in tensors_in(other)} == {"up_proj"}
    one = export(run.root / "two", tmp_path / "one", "--merge", "--adapter=default")
    assert_same_logits(load(one), new_model(run.root, "lora"))


def test_an_adapter_brings_its_tokens_along(run, tmp_path):
    from peft import PeftModel

    for case, words in {"tokens": 37, "resized": 40}.items():
        base = load(run.root / "llama")
        base.resize_token_embeddings(words, mean_resizing=False)
        model = PeftModel.from_pretrained(base, export(run.root / case, tmp_path / case))
        assert_close(model(TOKENS).logits, run.logits[case])
    assert "cannot be merged" in refusal(run.root / "tokens", tmp_path / "out", "--merge")


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_are_merged_in_a_model_that_is_not_from_transformers(use_dora):
    def plain():
        return nn.Sequential(nn.Conv2d(3, 5, (2, 3)), nn.Flatten(2), nn.Conv1d(5, 4, 2))

    adapted = with_lora(plain(), target_modules=["0", "2"], use_dora=use_dora)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.add_(torch.rand_like(parameter))
    (merged := plain()).load_state_dict(taken(adapted))
    images = torch.randn(2, 3, 4, 5)
    assert_close(merged(images), adapted(images))


def test_the_architecture_is_the_one_that_was_trained(run, tmp_path):
    from transformers import AutoModelForSequenceClassification

    older = undescribed(run.root / "classifier", tmp_path / "older")
    for number, checkpoint in enumerate([run.root / "classifier", older]):
        out = export(checkpoint, tmp_path / str(number))
        assert document(out / "config.json")["architectures"] == ["LlamaForSequenceClassification"]
        model = AutoModelForSequenceClassification.from_pretrained(out)
        assert_close(model(TOKENS).logits, run.logits["classifier"])


def test_an_adapter_without_its_base_or_its_config_is_refused(run, tmp_path):
    lora, base, out = run.root / "lora", run.root / "llama", tmp_path / "out"
    moved = base.rename(tmp_path / "moved")
    try:
        message = refusal(lora, out, "--merge")
        assert f"Its base, {base}, is neither" in message and "Pass --base" in message
        export(lora, tmp_path / "merged", "--merge", "--base", moved)
    finally:
        moved.rename(base)
    assert_close(tensors_in(tmp_path / "merged"), run.served["lora"])
    assert "gpt2 lacks model.embed_tokens" in refusal(
        lora, out, "--merge", "--base", base.parent / "gpt2"
    )
    assert "no model.safetensors" in refusal(lora, out, "--merge", "--base", lora)
    assert "'pissa' changed them" in refusal(run.root / "pissa", out, "--merge")
    assert "in another layout" in refusal(run.root / "lora on fused", out, "--merge")
    older = undescribed(lora, tmp_path / "older")
    assert "pass --adapter-config" in refusal(older, out)
    adapter = export(lora, tmp_path / "adapter")
    assert_close(tensors_in(export(older, out, "--adapter-config", adapter)), tensors_in(adapter))


def test_an_export_that_would_load_without_its_weights_is_refused(run, tmp_path):
    root, out = run.root, tmp_path / "out"
    assert "Pass --base" in refusal(root / "frozen", out)
    filled = export(root / "frozen", tmp_path / "filled", "--base", root / "llama")
    assert_close(tensors_in(filled), tensors_in(root / "llama"))
    assert "names begin with body.model" in refusal(root / "wrapped", out)
    assert "not LoRA" in refusal(root / "ia3", out)
    assert "would load this export without" in refusal(
        undescribed(root / "ia3", tmp_path / "3"), out
    )
    assert "no LoRA adapter" in refusal(root / "tied", out, "--merge")
    assert "Export to another folder" in refusal(root / "lora", filled)
    adapter = export(root / "lora", tmp_path / "adapter")
    assert "Export to another folder" in refusal(root / "lora", adapter, "--merge")
    assert "another model's config.json" in refusal(root / "experts", filled)
    assert "ties the embeddings" in refusal(root / "embedding", filled, "--merge")
    export(root / "wrapped", out, "--state-dict")
    assert "body.lm_head.weight" in tensors_in(out) and not (out / "config.json").exists()
    with pytest.warns(AnyzeroWarning, match="peft's names"):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(
            root / "lora", tmp_path, tag="whole"
        )
    assert not (tmp_path / "config.json").exists()


def test_the_commands_find_the_last_save_in_a_trainers_output(run, tmp_path):
    shutil.copytree(run.root / "tied", tmp_path / "checkpoint-9")
    shutil.copytree(run.root / "lora", tmp_path / "checkpoint-10")
    (tmp_path / "checkpoint-11").mkdir()  # a save that was cut off

    def inspect(*flags):
        return json.loads(invoke("checkpoint", "inspect", tmp_path, "--json", *flags).output)

    found = inspect()
    assert Path(found["folder"]) == tmp_path / "checkpoint-10/lean"
    assert found["trainer_saves"] == ["checkpoint-10", "checkpoint-9"]
    assert (found["architecture"], found["adapters"]) == ("LlamaForCausalLM", ["default"])
    assert Path(inspect("--tag=checkpoint-9")["folder"]) == tmp_path / "checkpoint-9/lean"
    assert Path(inspect("--tag=whole")["folder"]) == tmp_path / "checkpoint-10/whole"
    assert "checkpoint-10, checkpoint-9" in invoke("checkpoint", "inspect", tmp_path).output
    assert "checkpoint-10/lean is intact" in invoke("checkpoint", "verify", tmp_path).output
    assert (export(tmp_path, tmp_path / "out") / "adapter_config.json").exists()


def save_with_a_layer_named_as_pefts_are(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES, **MLP))
    model.model.lora_A = nn.Linear(2, 2)
    engine_for(model).save_checkpoint(folder)


def test_a_models_own_lora_layer_is_not_taken_for_pefts(tmp_path):
    run_ranks(1, save_with_a_layer_named_as_pefts_are, tmp_path / "saved")
    out = export(tmp_path / "saved", tmp_path / "out")
    assert "model.lora_A.weight" in tensors_in(out) and (out / "config.json").exists()
