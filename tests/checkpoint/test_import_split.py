"""Importing split models, from files that imitate DeepSpeed's. The real ones are `peer` tests."""

import random
import re

import pytest
import torch

from anyzero.checkpoint.deepspeed.tensors import Block, Joined, Scattered, strides_of
from anyzero.checkpoint.format.reader import Reader
from tests.checkpoint.support import assert_identical
from tests.cli.commands import invoke

WHOLE = {
    "0.qkv": torch.arange(24.0).view(8, 3),
    "0.down": torch.arange(10.0).view(2, 5),
    "0.up": torch.arange(4.0),
    "0.norm": torch.arange(3.0),
}
RULES = ["--split=*.qkv=0:2,1,1", "--split=*.down=1", "--split=*.up=0", "--split=*=whole"]
MEGATRON = {
    "tp_replicated_parameter_patterns": [r"\d+.norm"],
    "parameter_with_row_parallelism_patterns": [r"\d+.down"],
    "parameter_to_average_patterns": [r"\d+.qkv"],
}


def parts_of(rank):
    return {
        "0.qkv": WHOLE["0.qkv"][[2 * rank, 2 * rank + 1, 4 + rank, 6 + rank]],
        "0.down": WHOLE["0.down"].split(3, 1)[rank].clone(),
        "0.up": WHOLE["0.up"].chunk(2)[rank].clone(),
        "0.norm": WHOLE["0.norm"],
    }


def write(folder, rank, module, **keys):
    folder.mkdir(exist_ok=True)
    counts = {"global_steps": 1, "skipped_steps": 0, "dp_world_size": 1, "mp_world_size": 1}
    state = {"module": module, "buffer_names": [], "optimizer": None} | counts | keys
    torch.save(state, folder / f"mp_rank_{rank:02d}_model_states.pt")


def write_stage_1(folder, rank, trained, **keys):
    """Each parameter's `exp_avg` is its weights, negated."""
    shapes = [{name: tensor.shape for name, tensor in trained.items()}]
    write(folder, rank, param_shapes=shapes, **{"module": trained, "mp_world_size": 2} | keys)
    flat = torch.cat([tensor.flatten() for tensor in trained.values()])
    inner = {"state": {0: {"exp_avg": -flat}}, "param_groups": [{"params": [0], "lr": 0.1}]}
    state = {"single_partition_of_fp32_groups": [flat], "base_optimizer_state": inner}
    name = f"zero_pp_rank_0_mp_rank_{rank:02d}_optim_states.pt"
    torch.save({"optimizer_state_dict": state}, folder / name)


def write_tensor_ranks(folder, info=None):
    for rank in (0, 1):
        write_stage_1(folder, rank, parts_of(rank), universal_checkpoint_info=info)
    return folder


def imported(source, *options):
    """Each parameter's weights, once its `exp_avg` is known to be theirs."""
    done = invoke("checkpoint", "import", source, out := source.with_name("ours"), *options)
    assert done.exit_code == 0, done.output
    reader, weights = Reader.open(out), {}
    for parameter in reader.manifest.parameters:
        weights[parameter.names[0]] = values = reader.whole(parameter.weights)
        if "--weights-only" not in options and not parameter.frozen:
            assert torch.equal(reader.whole(parameter.optimizer.shaped["exp_avg"]), -values)
    return weights


def refused(source, *options):
    done = invoke("checkpoint", "import", source, out := source.with_name("never"), *options)
    assert done.exit_code == 1
    assert not out.exists()
    return " ".join(done.output.split())


def test_tensor_ranks_are_joined_as_the_user_or_the_files_say(tmp_path):
    source = write_tensor_ranks(tmp_path / "theirs")
    assert_identical(imported(source, *RULES), WHOLE)
    assert "among 2 ranks: *.qkv, *.down, *.up, *.norm." in refused(source)
    assert "0.up should be the same" in refused(source, *RULES[:2], RULES[3])
    assert "0.down has the shapes [[2, 3], [2, 2]]" in refused(source, RULES[0], "--split=*=0")
    assert "Give a pattern" in refused(source, "--split=*=rows")
    assert imported(source, "--split=*.up=first", *RULES)["0.up"].tolist() == [0, 1]

    write_tensor_ranks(source, MEGATRON)
    assert "ranks: *.qkv." in refused(source)
    assert_identical(imported(source, RULES[0]), WHOLE)
    write_tensor_ranks(source, MEGATRON | {"tp_replicated_parameter_patterns": []})
    assert "ranks: *.norm." in refused(source, RULES[0])
    write_tensor_ranks(source, MEGATRON | {"tp_replicated_parameter_patterns": ["(.*)*x"]})
    assert "too intricate" in refused(source, RULES[0])

    (source / "zero_pp_rank_0_mp_rank_01_optim_states.pt").unlink()
    assert "mp_rank_01_optim_states.pt is missing" in refused(source, *RULES)


def test_a_config_that_was_saved_as_its_path(tmp_path):
    source = tmp_path / "theirs"
    for rank in (0, 1):
        write_stage_1(source, rank, parts_of(rank), ds_config="ds_config.json")
    assert_identical(imported(source, *RULES), WHOLE)

    # Four data ranks have a flat in two partitions, and only the config says which are the pairs.
    source, keys = tmp_path / "experts", {"dp_world_size": 4, "mp_world_size": 1}
    write_stage_1(source, 0, WHOLE, ds_config="ds_config.json", **keys)
    state = torch.load(source / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    state["optimizer_state_dict"]["ds_zero_partition_groups"] = [{"partition_count": 2}]
    for rank in range(4):
        torch.save(state, source / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    assert "which ranks shared each expert" in refused(source)


def test_autoep_with_autotp_is_refused(tmp_path):
    write(source := tmp_path / "theirs", 0, WHOLE, folding={"tp_size": 2})
    assert "AutoEP and AutoTP together" in refused(source)


def test_a_map_must_place_each_element_once(tmp_path):
    def with_map(second, shape=(4,), **keys):
        pieces = [{"shape": [2], "source": [at, [1]], "dest": [0, [1]]} for at in (0, second)]
        ranks = {i: {"shard_shape": [2], "pieces": [p | keys]} for i, p in enumerate(pieces)}
        params = {f"^{re.escape('0.up')}$": {"logical_shape": shape, "ranks": ranks}}
        info = {"affine_map": {"version": 1, "params": params}}
        return write_tensor_ranks(tmp_path / "theirs", info), *RULES[:2], "--split=*.norm=whole"

    assert_identical(imported(*with_map(2)), WHOLE)
    assert "do not make up" in refused(*with_map(1))
    assert "do not make up" in refused(*with_map(2, shape=[1 << 40]))
    assert "should be the same" in refused(*with_map(0, shape=[2]))
    assert "too small" in refused(*with_map(2, dest=[1, [1]]))
    assert "scaled or permuted" in refused(*with_map(2, scale=0.5))


def test_a_tensor_that_may_be_fused_is_not_plainly_joined_unless_the_user_insists(tmp_path):
    source = write_tensor_ranks(tmp_path / "theirs")
    assert "0.qkv may be a fused" in refused(source, "--split=*.qkv=0", *RULES)
    unbroken = torch.cat([parts_of(rank)["0.qkv"] for rank in (0, 1)])
    assert torch.equal(imported(source, "--split=*.qkv=0:1", *RULES)["0.qkv"], unbroken)
    for info in (
        {"parameter_with_sub_params": [{"patterns": [r"^0\.up$"]}]},
        {"autotp_unsupported_parameter_patterns": {r"^0\.up$": "its blocks are interleaved"}},
    ):
        assert "0.up may be a fused" in refused(write_tensor_ranks(source, info), *RULES)


def write_mapped(folder, parts, view, runs):
    """`runs` has each rank's runs along the view's last dimension but one."""
    whole, ranks = torch.empty(view), {}
    for rank, own in enumerate(runs):
        shard, pieces, at = torch.empty(*view[:-2], sum(map(len, own)), view[-1]), [], 0
        for run in own:
            source, dest = whole.narrow(-2, run.start, len(run)), shard.narrow(-2, at, len(run))
            places = [[each.storage_offset(), list(each.stride())] for each in (source, dest)]
            pieces.append({"shape": list(source.shape), "source": places[0], "dest": places[1]})
            at += len(run)
        ranks[rank] = {"shard_shape": list(shard.shape), "pieces": pieces}
    params = {r"^0\.qkv$": {"logical_shape": view, "ranks": ranks}}
    for rank, part in enumerate(parts):
        info = {"affine_map": {"version": 1, "params": params}}
        write_stage_1(folder, rank, {"0.qkv": part}, universal_checkpoint_info=info)
    return folder


def test_a_fused_projection_is_joined_by_its_map_whatever_the_user_says(tmp_path):
    source, whole = tmp_path / "theirs", WHOLE["0.qkv"]
    runs = [[range(2 * r, 2 * r + 2), range(4 + r, 5 + r), range(6 + r, 7 + r)] for r in (0, 1)]
    parts = [parts_of(rank)["0.qkv"] for rank in (0, 1)]
    write_mapped(source, parts, [8, 3], runs)
    for options in ([], ["--split=*=whole"], ["--split=*=0:1"]):
        assert_identical(imported(source, *options), {"0.qkv": whole})
    assert "does not fit" in refused(write_mapped(source, [p.T for p in parts], [8, 3], runs))

    # The rows are viewed as two blocks, each of which is cut unevenly.
    parts = [whole[[0, 1, 2, 4, 5, 6]], whole[[3, 7]]]
    write_mapped(source, parts, [2, 4, 3], [[range(3)], [range(3, 4)]])
    assert_identical(imported(source), {"0.qkv": whole})

    # Both ranks have the keys and the values.
    runs = [[range(2 * r, 2 * r + 2), range(4, 8)] for r in (0, 1)]
    parts = [whole[[*queries, *rest]] for queries, rest in runs]
    assert_identical(imported(write_mapped(source, parts, [8, 3], runs)), {"0.qkv": whole})
    parts[1][-1] += 1
    assert "should be the same" in refused(write_mapped(source, parts, [8, 3], runs))
    assert_identical(imported(source, "--split=*=first"), {"0.qkv": whole})


def test_the_stages_copies_of_a_tied_module_must_agree(tmp_path):
    source, name = tmp_path / "theirs", "tied_modules.embed.weight"
    embed, frozen = torch.arange(3.0), torch.ones(2)

    def with_second_copy(values):
        for rank, copy in enumerate([embed, values]):
            write_stage_1(source, rank, {name: copy}, module=None)
        for number, weight in enumerate([embed, frozen]):
            torch.save({"weight": weight}, source / f"layer_0{number}-model_states.pt")
        return source

    expected = {name: embed, "1.weight": frozen}
    assert_identical(imported(with_second_copy(embed)), expected)
    assert_identical(imported(with_second_copy(0 * embed)), expected)  # it had no gradients
    assert f"different values of {name}" in refused(with_second_copy(2 * embed))
    assert_identical(imported(source, f"--split={name}=first"), expected)


def test_stage_0_names_its_parameters_by_their_masters_or_not_at_all(tmp_path):
    source, masters = tmp_path / "theirs", {name: 1.001 * t for name, t in WHOLE.items()}

    def trained(names, has_masters=True):
        flat = torch.cat([masters[name].flatten() for name in names])
        state = {"state": {0: {"exp_avg": -flat}}, "param_groups": [{"params": [0]}]}
        if has_masters:
            state = {"optimizer_state_dict": state, "fp32_groups_flat": [flat]}
        write(source, 0, {name: t.bfloat16() for name, t in masters.items()}, optimizer=state)
        return source

    assert_identical(imported(trained(masters)), masters)
    assert "in its own order" in refused(trained(["0.up", "0.down"]))
    assert "named_parameters" in refused(trained(["0.up"], has_masters=False))
    assert imported(source, "--weights-only").keys() == masters.keys()
    masters["1.norm"] = masters["0.norm"]
    assert "0.norm or 1.norm" in refused(trained(["0.up", "1.norm"]))


@pytest.mark.parametrize("seed", range(10))
def test_any_span_of_a_joined_tensor(seed):
    draw = random.Random(seed)
    whole = torch.randn([draw.randint(2, 5) for _ in range(3)])
    dim, order = draw.randrange(3), draw.sample(range(3), 3)
    cut = draw.randrange(whole.shape[dim])
    blocks, sources = [], []
    for index, part in enumerate(whole.tensor_split([cut], dim)):
        sources.append(Scattered.of(stored := part.permute(order).contiguous()))
        strides = [strides_of(stored.shape)[order.index(each)] for each in range(3)]
        corner = [cut * index * (each == dim) for each in range(3)]
        blocks.append(Block(corner, part.shape, index, 0, strides))
    joined = Joined(whole.shape, blocks, sources)
    for _ in range(20):
        span = slice(*sorted(draw.sample(range(whole.numel() + 1), 2)))
        assert torch.equal(joined.read(span), whole.flatten()[span])
