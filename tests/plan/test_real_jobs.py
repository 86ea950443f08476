"""A plan with activations and adapters is within 15% of the peak that a real step reaches."""

import gc
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.tools.plan.activations import Batch
from anyzero.tools.plan.adapters import Lora
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.models import model_from
from anyzero.tools.plan.setups import Setup, Training
from anyzero.tools.plan.survey import Survey
from tests.cli.commands import invoke
from tests.support.live_bytes import LiveBytes
from tests.support.ranks import run_ranks
from tests.support.setups import run_on

WIDTH, WORDS, RANKS = 128, 1000, 2
COMMON = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 3}
COMMON |= {"num_attention_heads": 4, "intermediate_size": 4 * WIDTH}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2}
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 2, "architectures": ["LlamaForCausalLM"]},
    "gpt2": {"n_positions": 128, "architectures": ["GPT2LMHeadModel"]},
    "bert": {"max_position_embeddings": 128, "architectures": ["BertForMaskedLM"]},
}
PLAIN, RECOMPUTED = Batch(4, 96), Batch(4, 96, recomputes=True)


def write_config(folder, kind, **more):
    document = {"model_type": kind, **COMMON, **ARCHITECTURES[kind], **more}
    (folder / kind).mkdir(exist_ok=True)
    (folder / kind / "config.json").write_text(json.dumps(document))
    return folder / kind


def planned(folder, training, setup, ranks, device_memory):
    machine = Machine(ranks, ranks, device_memory, 1 << 40, None, 0, "fp32", not device_memory)
    return Survey(model_from(str(folder)), training, machine).needs[setup].device


def real_model(folder, training):
    import peft
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    model = (kind := getattr(transformers, config.architectures[0]))(config)
    if (lora := training.lora) and lora.has_4bit_base:
        model.save_pretrained(saved := folder / "saved")  # which only rank 0 writes
        dist.barrier()
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = kind.from_pretrained(saved, quantization_config=four_bits, device_map="cpu")
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora.rank, target_modules=lora.targets)
        )
    if training.batch.recomputes:
        model.activation_checkpointing_enable({"use_reentrant": False})
    return model.train()


def step(engine, batch):
    tokens = torch.randint(3, WORDS, (batch.size, batch.length)).to(engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def peak_of_the_allocator(folder, training, setup):
    accelerator = anyzero.get_accelerator()
    gc.collect()
    before = accelerator.memory_allocated()
    engine, *_ = anyzero.initialize(
        model=real_model(folder, training), config=training.config(setup)
    )
    for _ in range(2):  # the second step prefetches
        accelerator.reset_peak_memory_stats()
        step(engine, training.batch)
    return accelerator.max_memory_allocated() - before


def on_the_simulated_device(cases):
    torch._dynamo.config.disable = True  # bitsandbytes would try to compile for it, at every call
    plan = partial(planned, ranks=RANKS, device_memory=1 << 40)
    return [(plan(*case), peak_of_the_allocator(*case)) for case in cases]


def live_bytes():
    gc.collect()
    storages = [t.untyped_storage() for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    return sum({s.data_ptr(): s.nbytes() for s in storages if s.device.type == "cpu"}.values())


def peak_on_the_cpu(folder, training, setup):
    before = live_bytes()
    engine, *_ = anyzero.initialize(
        model=real_model(folder, training), config=training.config(setup)
    )
    step(engine, training.batch)
    at_rest = live_bytes() - before
    with LiveBytes() as counted:
        step(engine, training.batch)
    return at_rest + counted.peak


def on_the_cpu(cases):
    pairs = []
    for case in cases:
        pairs.append((planned(*case, ranks=1, device_memory=None), peak_on_the_cpu(*case)))
        gc.collect()
        gc.freeze()  # which makes the next search quick
    return pairs


def assert_within_15_percent(cases, pairs):
    ratios = {
        f"{folder.name}, {training}, {training.batch}, {setup}": round(plan / found, 3)
        for (folder, training, setup), (plan, found) in zip(cases, pairs, strict=True)
    }
    assert all(0.85 <= ratio <= 1.15 for ratio in ratios.values()), json.dumps(ratios, indent=2)


def test_three_architectures_on_the_simulated_device(tmp_path):
    """It has no fused attention, so that is left to the CPU."""
    jobs = [
        (Training("fp32", batch=PLAIN), Setup(3)),
        (Training("bf16", batch=RECOMPUTED), Setup(2)),
        (Training("fp32", batch=RECOMPUTED, lora=Lora(8)), Setup(3)),
    ]
    folders = [write_config(tmp_path, kind, attn_implementation="eager") for kind in ARCHITECTURES]
    cases = [(folder, *job) for folder in folders for job in jobs]
    qlora = Training("fp32", batch=Batch(1, 32, recomputes=True), lora=Lora(8, has_4bit_base=True))
    cases.append((folders[0], qlora, Setup(3)))
    pairs, _ = run_on("sim", RANKS, on_the_simulated_device, cases, timeout=600)
    assert_within_15_percent(cases, pairs)


def test_fused_attention_and_qlora_on_the_cpu(tmp_path):
    llama, gpt2, bert = (write_config(tmp_path, kind) for kind in ARCHITECTURES)
    jobs = [
        (llama, Training("fp32", batch=PLAIN)),
        (llama, Training("fp32", batch=RECOMPUTED)),
        (gpt2, Training("fp32", batch=PLAIN, lora=Lora(8))),
        (bert, Training("fp32", batch=PLAIN)),
        (llama, Training("fp32", batch=PLAIN, lora=Lora(8, has_4bit_base=True))),
        (llama, Training("fp32", batch=RECOMPUTED, lora=Lora(8, has_4bit_base=True))),
    ]
    cases = [(*job, Setup(1)) for job in jobs]
    assert_within_15_percent(cases, run_ranks(1, on_the_cpu, cases, timeout=600)[0])


def test_the_batch_and_the_adapters_decide_what_fits(tmp_path):
    folder, out = write_config(tmp_path, "llama"), tmp_path / "out.json"

    def plan(*flags):
        machine = "--device-memory=40MB", "--host-memory=1GB", "--ranks=2", "--overwrite"
        return invoke("plan", folder, *machine, "-o", out, "--sequence-length=128", *flags)

    done = plan("--micro-batch=12")
    assert done.exit_code == 1 and "and so does --recompute" in done.output
    done = plan("--micro-batch=12", "--recompute", "--qlora=4", "--lora-targets=q_proj,v_proj")
    assert done.exit_code == 0 and "(activations)" in done.output, done.output
    assert [row for row in done.output.splitlines() if row.split()[:1] == ["3"]]
    assert json.loads(out.read_text())["train_micro_batch_size_per_gpu"] == 12
    assert plan("--trainer").exit_code == 0
    assert json.loads(out.read_text())["train_micro_batch_size_per_gpu"] == "auto"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1M --sequence-length=8", "config.json, not a count"),
        ("1M --lora=8", "config.json, not a count"),
        ("1M --recompute", "need --sequence-length"),
        ("1M --lora=1 --qlora=1", "not both"),
        ("1M --lora-targets=a", "needs --lora"),
        ("llama --lora=1 --lora-targets=absent", "peft refuses --lora-targets absent"),
        ("bert --sequence-length=8", "returns no loss"),
    ],
)
def test_bad_input_is_refused(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path, "llama")
    write_config(tmp_path, "bert", architectures=["BertModel"])
    done = invoke("plan", *line.split())
    assert done.exit_code and message in done.output, done.output
