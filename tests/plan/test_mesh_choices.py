"""`anyzero plan --global-batch` chooses as people do in the well-known cases, and says why."""

import json
import random
import re
import shlex
from pathlib import Path

import pytest

from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.parallel.pipeline.schedules.simulation import simulate
from anyzero.tools.plan.cluster import Cluster, Group
from anyzero.tools.plan.meshes import timing
from anyzero.tools.plan.meshes.lengths import length_of
from anyzero.tools.plan.meshes.search import handicap
from anyzero.tools.plan.meshes.strategies import Request, orders_for
from tests.cli.commands import invoke
from tests.plan.meshes import search_of, write_model

WRITTEN = Path("anyzero_config.json")
GPUS = "--device-memory 80GiB"
SLOW_LINK = "--ranks 2 --ranks-per-host 1 --dtype fp32 --network-bandwidth 1Gbit/s"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model, options):
    return invoke("plan", write_model(Path(), model), *shlex.split(options))


def plan(model, options):
    """The sizes in the config that it writes, and its output as one line."""
    done = run(model, f"{options} --overwrite")
    assert done.exit_code == 0, done.output
    print(done.output)
    checked = invoke("config", "check", WRITTEN)
    assert checked.exit_code == 0 and "Warning" not in checked.output, checked.output
    config = json.loads(WRITTEN.read_text())
    if "--global-batch" in options and "--trainer" not in options:
        assert f"--global-batch {config['train_batch_size']} " in options
    sizes = {
        "pp": config.get("pipeline", {}).get("stages"),
        "sp": config.get("sequence_parallel_size"),
        "tp": config.get("tensor_parallel", {}).get("autotp_size"),
        "ep": config.get("expert_parallel", {}).get("autoep_size"),
    }
    return {axis: size for axis, size in sizes.items() if size}, " ".join(done.output.split())


def test_a_small_model_on_one_host_gets_plain_zero():
    sizes, said = plan("1B", f"{GPUS} --ranks 8 --global-batch 256 --sequence-length 2048")
    assert sizes == {} and "No splitting" in said and "never been checked on a GPU" in said


def test_a_slow_link_gets_a_pipeline_unless_the_script_cannot_run_one():
    """The model and the batch are those of the pipeline's benchmark."""
    line = f"{SLOW_LINK} --global-batch 8 --micro-batch 1 --sequence-length 64"
    sizes, said = plan("28M", f"{line} --draw")
    assert sizes == {"pp": 2}
    assert re.search(r"only activations, between hosts\. Without a pipeline, the best step", said)
    assert "engine.train_batch" in said and "rank 1" in said
    for way_out in ("--pp 1", "--trainer"):
        sizes, said = plan("28M", f"{line} {way_out}")
        assert "pp" not in sizes and "train_batch(" not in said


def test_tensors_are_split_within_a_host():
    """Two sequences are too few for sixteen replicas."""
    line = f"{GPUS} --ranks 16 --global-batch 2 --sequence-length 4096 --trainer"
    sizes, said = plan("8B", line)
    assert sizes == {"tp": 8} and "summed within a host" in said
    assert "per_device_train_batch_size=1 and gradient_accumulation_steps=1" in said
    zero = json.loads(WRITTEN.read_text())["zero_optimization"]
    assert zero["stage3_gather_16bit_weights_on_model_save"]


@pytest.mark.sweep
def test_a_very_long_sequence_is_split():
    line = f"{GPUS} --ranks 32 --global-batch 1 --sequence-length 524288 --recompute"
    sizes, said = plan("8B", line)
    assert sizes["sp"] >= 8 and "Without sequence parallelism, nothing fits" in said


@pytest.mark.sweep
def test_a_large_mixture_gets_its_experts_divided():
    line = f"{GPUS} --ranks 2048 --global-batch 15360 --sequence-length 4096 --recompute"
    sizes, said = plan("671B", line)
    assert sizes["ep"] >= 8 and "Without expert parallelism" in said


@pytest.mark.sweep
def test_70_billion_parameters_on_thousands_of_ranks():
    line = f"{GPUS} --ranks 4096 --global-batch 1024 --sequence-length 8192"
    sizes, _ = plan("70B", line)
    assert sizes["pp"] > 1 and 1 < sizes.get("sp", 1) * sizes.get("tp", 1) <= 8


def test_a_released_command_line_splits_nothing():
    sizes, said = plan("small mixture", "--ranks 8 --ranks-per-host 1 --sequence-length 64")
    assert sizes == {} and "The fastest that fits is stage 0" in said


def test_when_nothing_fits_it_says_what_would():
    line = "--ranks 2 --global-batch 4 --sequence-length 512 --device-memory"
    done = run("small", f"{line} 8MiB")
    assert done.exit_code == 1 and not WRITTEN.exists()
    number, unit = re.search(r"must have ([\d.]+) (.iB)", " ".join(done.output.split())).groups()
    assert run("small", f"{line} {float(number) + 0.1}{unit}").exit_code == 0


@pytest.mark.sweep
def test_adapters_are_planned_and_a_4_bit_base_is_not_split_by_tensor():
    line = "--ranks 2 --global-batch 4 --sequence-length 64"
    assert plan("small", f"{line} --lora 4 --tp 2")[0] == {"tp": 2}
    assert "tp was left out, since initialize says" in plan("small", f"{line} --qlora 4")[1]


def test_the_bounds_never_rule_out_the_best(tmp_path):
    figures = {"ranks_per_host": 2, "device_speed": 1e11, "network_bandwidth": 1e8}
    search = search_of(write_model(tmp_path, "small"), Request(16), 128, 4, **figures)

    def score(strategy):
        return search.timing.step(strategy).total * handicap(strategy)

    assert len(search.strategies) > 150
    for each in search.strategies:
        most = 1.001 * search.timing.step(each).total
        assert search.timing.bound_if_even(each) <= most >= search.timing.bound(each), each
        assert search.timing.bound_of_passes(each) <= most, each
        assert search.memory.bound_if_even(each) <= 1.01 * search.memory.bound(each), each
    for each in search.strategies[::10]:
        assert search.memory.bound(each) <= 1.01 * search.memory.peak(each).device, each
    for wanted in (lambda _: True, lambda s: s.tp > 1, lambda s: s.pp == 4, lambda s: s.stage == 3):
        assert score(search.fastest(wanted)) == min(map(score, filter(wanted, search.strategies)))


def test_a_long_step_is_estimated_as_if_all_of_it_were_simulated(tmp_path, monkeypatch):
    figures = {"ranks_per_host": 1, "device_speed": 1e11, "network_bandwidth": 1e8}
    request = Request(41, pp=2, micro_batch=1)
    search = search_of(write_model(tmp_path, "small"), request, 128, 2, **figures)
    quick = [search.timing.step(each).total for each in search.strategies]
    monkeypatch.setattr(timing, "_ROUNDS_SIMULATED", 41)
    search = search_of(write_model(tmp_path, "small"), request, 128, 2, **figures)
    assert quick == pytest.approx([search.timing.step(s).total for s in search.strategies], 0.03)


@pytest.mark.parametrize("order", orders_for(None, None), ids=str)
def test_a_schedules_length_is_the_simulations(order):
    generator = random.Random(0)
    times = [{kind: generator.random() for kind in Kind} for _ in range(3 * order.stages_per_rank)]
    timetable = simulate(order.make(3, 7), lambda a: times[a.stage][a.kind], latency=0.3)
    assert length_of(order, 3, 7, times, 0.3) == pytest.approx(timetable.length)


def test_the_operations_are_those_that_torch_counts(tmp_path):
    """With no other cost, a step is its operations, however it is divided between the ranks."""
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    folder = write_model(tmp_path, "small")
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    model, tokens = transformers.LlamaForCausalLM(config), torch.ones(4, 32, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens).loss.backward()
    search = search_of(folder, Request(4, pp=1), 32, 2, device_speed=1)
    times = [search.timing.step(each).total for each in search.strategies]
    assert {each.split_axes for each in search.strategies} == {(), ("sp",), ("tp",)}
    assert times == pytest.approx([counter.get_total_flops() / 2] * len(times), rel=0.01)


def test_a_hosts_ranks_share_its_network():
    figures = {"link_bandwidth": 100, "network_bandwidth": 8, "link_latency": 0}
    cluster = Cluster(ranks=8, ranks_per_host=4, network_latency=0, **figures)
    assert cluster.ring_seconds(Group(4), 400) == 300 / 100
    assert cluster.ring_seconds(Group(8), 800) == 700 / 8
    assert cluster.ring_seconds(Group(2, stride=4), 200) == 4 * 100 / 8
    assert cluster.all_to_all_seconds(Group(8), 800) == 4 * 400 / 8
    assert cluster.send_seconds(Group(2, stride=2), 100) == 100 / 100
    assert cluster.send_seconds(Group(2, stride=4), 100) == 4 * 100 / 8


def test_a_drawing_of_1f1b():
    done = invoke("plan", "--draw", "--pp", 2, "--accumulation", 3)
    assert "rank 0  F0 F1 ......B0    F2 B1    ...B2\n" in done.output, done.output
    assert "rank 1  ...F0 B0    F1 B1    F2 B2    ......\n" in done.output
    assert "idle for 25% of the step" in done.output and not WRITTEN.exists()


@pytest.mark.parametrize(
    ("options", "letters"),
    [
        ("--schedule 1f1b", "FB"),
        ("--schedule zero_bubble", "FBW"),
        ("--schedule interleaved", "FBfb"),
        ("--stages-per-rank 3", "FBfbFB"),
        ("--schedule zero_bubble_v", "FBWfbw"),
    ],
)
@pytest.mark.parametrize(("ranks", "count"), [(4, 2), (3, 12)])
def test_a_drawing_has_every_action_of_every_rank(options, letters, ranks, count):
    done = invoke("plan", "--draw", "--pp", ranks, "--accumulation", count, *options.split())
    expected = sorted(f"{letter}{index}" for letter in letters for index in range(count))
    for rank in range(ranks):
        row = " ".join(re.findall(rf"^rank {rank} (.*)", done.output, re.M))
        assert sorted(re.findall(r"[A-Za-z]\d+", row)) == expected
    assert max(map(len, done.output.splitlines())) <= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tp 3", "4 ranks cannot be arranged as tp 3"),
        ("--pp 1 --dp 2 --sp 1 --tp 1", "cannot be arranged"),
        ("--dp 4 --micro-batch 4", "a multiple of 16"),
        ("--dp 4 --micro-batch 1 --accumulation 1", "No mesh of 4 ranks suits"),
        ("--hpz 3", "No mesh of 4 ranks suits"),
        ("--hpz 2 --stage 1", "--hpz is for stage 3"),
        ("--stage 4", "--stage"),
        ("--ep 2", "initialize would refuse --ep 2. expert_parallel found no experts"),
        ("--ranks 8 --tp 8", "it has only 4 heads"),
        ("--ranks 8 --pp 8", "only 4 blocks"),
        ("--pp 4 --schedule interleaved", "only 4 blocks"),
        ("--schedule gpipe", "Use one of 1f1b"),
        ("--schedule 1f1b --stages-per-rank 2", "needs a --stages-per-rank of 1"),
        ("--schedule 1f1b --pp 1", "but --pp is 1"),
        ("--pp 2 --trainer", "Trainer cannot run a pipeline"),
        ("--sp 2 --trainer", "parallelism_config"),
        ("--nvme-path swap", "without offload"),
        ("--network-bandwidth 25", "as 25GB/s or 200Gbit/s"),
        ("--link-bandwidth 10Gb/s", "--link-bandwidth is '10Gb/s'"),
        ("--memory-bandwidth 0GB/s", "at least 1kB/s"),
        ("--device-speed 1e999TFLOPS", "as 400TFLOPS"),
        ("--link-latency=-1us", "as 10us"),
    ],
)
def test_a_mesh_that_cannot_be_had_is_refused(options, message):
    done = run("small", f"--ranks 4 --global-batch 8 --sequence-length 16 {options}")
    assert done.exit_code and message in " ".join(done.output.split()), done.output
    assert not WRITTEN.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Give a MODEL"),
        ("--draw", "needs --pp"),
        ("--draw --pp 2 --ranks 4", "--ranks needs a MODEL"),
        ("--draw --pp 1000 --accumulation 1000", "up to 16,384"),
        ("7B --tp 2", "--tp needs --global-batch"),
        ("7B --network-latency 1ms", "--network-latency needs --global-batch"),
        ("7B --global-batch 8", "needs --sequence-length"),
        ("7B --global-batch 8 --sequence-length 8", "config.json, not a count"),
    ],
)
def test_options_that_lack_another_are_refused(line, message):
    done = invoke("plan", *line.split())
    assert done.exit_code and message in " ".join(done.output.split()), done.output
