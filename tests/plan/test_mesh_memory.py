"""The memory that is planned for a mesh is what its ranks then hold, and its config trains."""

import gc
import json
from functools import partial

import pytest
import torch

import anyzero
from anyzero.tools.plan.meshes.strategies import Request
from anyzero.zero.offload.places import Place
from tests.cli.commands import invoke
from tests.parallel.support import (
    LENGTH,
    SAMPLES,
    Job,
    assert_matches,
    tiny_model,
    train,
    train_reference,
)
from tests.parallel.tiny import tiny_config
from tests.plan.meshes import search_of, write_model
from tests.support.ranks import fork_after_importing
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

TOKENS = 64
UNSPLIT = {"pp": 1, "sp": 1, "tp": 1, "ep": 1, "hpz": 1, "micro_batch": 2}

# The model, the sequences in a step, what is fixed, and how it trains.
ON_TWO = {
    "tp": ("small", 4, {"tp": 2, "micro_batch": 4}, {}),
    "tp, bf16, recomputed": ("small", 4, {"tp": 2}, {"dtype": "bf16", "recomputes": True}),
    "sp": ("small", 4, {"sp": 2, "stage": 3, "micro_batch": 4}, {}),
    "sp, whole logits": ("small with its own loss", 4, {"sp": 2, "micro_batch": 4}, {}),
    "ep": ("small mixture", 8, {"ep": 2, "stage": 1, "micro_batch": 4}, {}),
    "ep, stage 3": ("small mixture", 4, {"ep": 2, "stage": 3}, {"dtype": "bf16"}),
    "1f1b, tied": ("small tied", 8, {"pp": 2, "schedule": "1f1b"}, {}),
    "1f1b, stage 3": ("small", 6, {"pp": 2, "schedule": "1f1b", "stage": 3}, {}),
    "interleaved": ("small", 8, {"pp": 2, "schedule": "interleaved"}, {}),
    "zero_bubble": ("small", 8, {"pp": 2, "schedule": "zero_bubble"}, {"recomputes": True}),
    "zero_bubble_v": ("small", 8, {"pp": 2, "schedule": "zero_bubble_v"}, {}),
}
ON_FOUR = {
    "pp, tp": ("small tied", 4, {"pp": 2, "tp": 2, "schedule": "1f1b"}, {}),
    "pp, dp": ("small", 8, {"pp": 2, "stage": 2, "schedule": "zero_bubble_v"}, {"dtype": "bf16"}),
    "dp, tp": ("small", 4, {"tp": 2, "stage": 3}, {}),
    "sp, hpZ": ("small", 4, {"sp": 2, "hpz": 2}, {}),
    "dp, ep": ("small mixture", 8, {"ep": 2, "stage": 2}, {}),
    "tp, ep": ("small mixture", 4, {"ep": 2, "tp": 2, "stage": 1}, {}),
}
# The architecture and the options, for configs that are written and then trained.
WRITTEN = {
    "a slow network": ("llama", "--ranks-per-host 2 --network-bandwidth 1Mbit/s"),
    "sp and tp": ("llama", "--dp 1 --sp 2 --tp 2"),
    "groups": ("llama", "--dp 4 --hpz 2"),
    "a pipeline at stage 3": ("gpt2", "--pp 2 --dp 2 --stage 3 --schedule zero_bubble"),
    "a pipeline of experts": ("qwen3_moe", "--pp 2 --ep 2 --schedule interleaved"),
}
SAMPLE = {"tp", "sp, whole logits", "ep", "zero_bubble", "pp, tp", "a slow network", "sp and tp"}


@pytest.fixture(autouse=True)
def ranks_have_transformers(monkeypatch):
    models = (
        f"transformers.models.{name}.modeling_{name}"
        for name in ("auto", "bamba", "llama", "qwen3_moe")
    )
    fork_after_importing(monkeypatch, *models, "tests.parallel.tiny")


def real_engine(folder, config, recomputes):
    import transformers

    torch.manual_seed(0)
    settings = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    settings.use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(settings)
    if recomputes:
        model.activation_checkpointing_enable({"use_reentrant": False})
    return anyzero.initialize(model=model.train(), config=config)[0]


def step(engine):
    generator = torch.Generator().manual_seed(engine.dp_rank)
    shape = engine.train_micro_batch_size_per_gpu(), TOKENS
    tokens = torch.randint(3, 512, shape, generator=generator).to(engine.device)
    batches = [{"input_ids": tokens, "labels": tokens}] * engine.gradient_accumulation_steps()
    if "pipeline" in engine.config:
        engine.train_batch(iter(batches))
        return
    for batch in batches:
        engine.backward(engine(**batch).loss)
        engine.step()


def peak_of_the_allocator(*job):
    accelerator = anyzero.get_accelerator()
    gc.collect()
    before = accelerator.memory_allocated()
    engine = real_engine(*job)
    for _ in range(2):  # the second step prefetches
        accelerator.reset_peak_memory_stats()
        step(engine)
    return accelerator.max_memory_allocated() - before


def footprint(*job):
    step(engine := real_engine(*job))
    return engine.footprint().device


def planned(cases, ranks, folder, measure):
    """For each case, the needs of each rank, and the scenario that measures them."""
    needs, scenarios = {}, {}
    for name, (model, batch, fixed, training) in cases.items():
        path = write_model(folder, model)
        search = search_of(path, Request(batch, **UNSPLIT | fixed), TOKENS, ranks, **training)
        best = search.fastest()
        needs[name] = [search.memory.on_rank(best, r * best.pp // ranks) for r in range(ranks)]
        assert search.memory.peak(best).device == max(each.device for each in needs[name])
        config = best.config(search.training)
        scenarios[name] = partial(measure, path, config, search.training.batch.recomputes)
    return needs, scenarios


def chosen(cases, in_sample):
    """CI runs a sample of the cases, and the sweeps run the others."""
    return {name: case for name, case in cases.items() if (name in SAMPLE) == in_sample}


sample_and_rest = pytest.mark.parametrize(
    "in_sample",
    [pytest.param(True, id="sample"), pytest.param(False, id="rest", marks=pytest.mark.sweep)],
)


@sample_and_rest
def test_each_ranks_peak_is_within_15_percent_of_the_allocators(subtests, tmp_path, in_sample):
    needs, scenarios = planned(chosen(ON_TWO, in_sample), 2, tmp_path, peak_of_the_allocator)

    def check(name, peaks):
        assert [each.device for each in needs[name]] == pytest.approx(peaks, rel=0.15)

    options = {"env": {"ANYZERO_SIM_WITHOUT": "kernels"}, "timeout": 400}
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios, check, **options)


def pipeline_step(engine, batches):
    return engine.train_batch(iter([{"input_ids": x, "labels": x} for x in batches]))


def job_as_written(folder, architecture, options):
    """It differs from the file only in its optimizer, which must show a gradient's scale."""
    tiny_config(architecture, num_hidden_layers=4).to_json_file(model := folder / "config.json")
    batch = f"--global-batch {4 * SAMPLES} --micro-batch {SAMPLES} --sequence-length {LENGTH}"
    flags = f"--ranks 4 --dtype fp32 {batch} {options} --overwrite".split()
    done = invoke("plan", model, *flags, "-o", written := folder / "written.json")
    assert done.exit_code == 0, done.output
    config = json.loads(written.read_text())
    del config["optimizer"]
    return Job(
        model=partial(tiny_model, architecture, num_hidden_layers=4),
        config=config,
        accumulation=config["gradient_accumulation_steps"],
        run_step=pipeline_step if "pipeline" in config else None,
    )


@sample_and_rest
def test_four_ranks_hold_the_planned_state_and_train_as_one_process(subtests, tmp_path, in_sample):
    needs, scenarios = planned(chosen(ON_FOUR, in_sample), 4, tmp_path, footprint)
    lines = chosen(WRITTEN, in_sample)
    jobs = {name: job_as_written(tmp_path, *line) for name, line in lines.items()}

    def check(name, results):
        if name in needs:
            state = [each.state[Place.DEVICE] for each in needs[name]]
            assert state == pytest.approx(results, rel=0.02)
            return
        job = jobs[name]
        assert job.accumulation * results[0].data_ranks == 4
        if "pipeline" in job.config:  # whose loss is the mean over the replicas
            references = train_reference(job, results[0].data_ranks)
            mean = torch.tensor([each.losses for each in references]).mean(0).tolist()
            assert all(each.losses == pytest.approx(mean, rel=1e-4) for each in results)
            results = [each._replace(losses=references[each.data_rank].losses) for each in results]
        assert_matches(job, results)

    scenarios |= {name: partial(train, job) for name, job in jobs.items()}
    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios, check, timeout=400)
