import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyzero.config import BatchSizes, parse_config, read_config
from anyzero.errors import AnyzeroWarning, ConfigError

CLEAN = {"train_batch_size": 8, "zero_optimization": {"stage": 2}}


def test_infinity_as_python_writes_it_and_a_quoted_stage_are_understood(tmp_path):
    document = {"steps_per_print": float("inf"), "zero_optimization": {"stage": "3"}}
    (tmp_path / "config.json").write_text(json.dumps(document, indent=2))
    config = parse_config(read_config(tmp_path / "config.json"))
    assert (config.steps_per_print, config.zero_optimization.stage) == (float("inf"), 3)


def test_the_defaults_are_deepspeeds():
    config = parse_config({})
    assert config.gradient_clipping == 1.0
    assert config.zero_optimization.stage == 0
    assert config.zero_optimization.param_persistence_threshold == 100_000
    assert not config.bf16.enabled


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(CLEAN).encode(),
        json.dumps(CLEAN, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        b'{ // mine\n "train_batch_size": 8, /* two */ "zero_optimization": {"stage": 2,},\n}\n\n',
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    file = tmp_path / "my config.json"
    file.write_bytes(saved)
    assert read_config(file) == read_config(str(file)) == CLEAN


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (b'{\n  "a": 1,\n  "b": {"c" 2}\n}', "line 3, column 13"),
        (b'{\n  "a": {"b": 1}\n', "line 3, column 1"),
        (b'{"a": 1, /* open', "line 1"),
        (b'{"a": Infinity, "b": 1}', "Put Infinity in quotes"),
        (b'{"a": {"b": NaN}}', "Put NaN in quotes"),
        (b'{"a": 1, "a": 2}', "'a' 2 times"),
        (b"```json\n{}\n```\n", "Markdown fence"),
        (b"[1]", "must hold an object"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "more than 32 deep"),
        (b"[" * 100_000, "more than 32 deep"),
        (b" " * 1_000_001, "larger than 1 MB"),
        (b"\n", "is empty"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, saved, expected):
    if saved:
        (tmp_path / "bad.json").write_bytes(saved)
    with pytest.raises(ConfigError, match=f"bad.json.*{expected}"):
        read_config(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage is 4: .*0, 1, 2 or 3"),
        ({"gradient_clipping": -1}, "gradient_clipping is -1: .*greater than or equal to 0"),
        ({"train_batch_size": 2.5}, "train_batch_size is 2.5: .*integer"),
        ({"train_batch_size": True}, "train_batch_size is True: .*number"),
        ({"csv_monitor": {"enabled": True, "job_name": "a/../../b"}}, "job_name .* inside"),
        ({"tensorboard": {"enabled": True, "job_name": "/etc"}}, "job_name .* inside"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"bf16": True}, "bf16 is True: .*section"),
        ({"communication_data_type": "int8"}, "'fp32', 'bf16' or 'fp16'"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, r"\.reduce_bucket_size is 'big'"),
    ],
)
def test_a_bad_value_is_named_with_what_is_allowed(document, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_config(document)


@pytest.mark.parametrize(
    ("document", "key"),
    [
        ({"amp": {"enabled": True}}, "amp"),
        ({"deterministic_mode": True}, "deterministic_mode"),
        ({"quantization": {"subchannel": {"enabled": True}}}, "quantization"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow"),
        ({"sparse_attention": {"mode": "fixed"}}, "sparse_attention"),
        ({"expert_parallel": {"enabled": True, "top_k": 2}}, "top_k"),
    ],
)
def test_a_missing_feature_that_changes_the_result_is_refused_by_name(document, key):
    with pytest.raises(ConfigError, match=f"{key} asks for"):
        parse_config(document)


@pytest.mark.filterwarnings("error")
def test_hints_old_names_and_features_that_are_off_pass_in_silence():
    zero = {
        "stage": 3,
        "reduce_bucket_size": 5e8,
        "stage3_prefetch_bucket_size": 15099494.4,
        "stage3_max_reuse_distance": "auto",
        "param_persistence_threshold": 1e4,
        "offload_param": {"device": "none", "nvme_path": None},
    }
    config = parse_config(
        {
            "_comment": "mine",
            "steps_per_print": float("inf"),
            "fp16": {"enabled": "auto", "loss_scale": 0},
            "amp": {"enabled": False},
            "bfloat16": {"enabled": True},
            "zero_optimization": zero,
        }
    )
    assert config.bf16.enabled
    assert config.zero_optimization.param_persistence_threshold == 10_000


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"gradient_cliping": 1}, "'gradient_cliping'.*Did you mean 'gradient_clipping'"),
        ({"offload_optimizer": {}}, "Did you mean 'zero_optimization.offload_optimizer'"),
        ({"zero_optimization": {"stag": 1}}, "Did you mean 'zero_optimization.stage'"),
        ({"zero_optimization.stage": 1}, 'Write "zero_optimization": {"stage": ...}.$'),
        ({"optimizer": {"params.lr": 1}}, 'Write "params": {"lr": ...}.$'),
        ({"zero_optimization.stag": 1}, "'zero_optimization.stage', with each section as an"),
        ({"bf16": {}, "bfloat16": {"enabled": True}}, "'bfloat16' is ignored.*given as 'bf16'"),
        ({"qqqq": 1}, "'qqqq' is ignored"),
    ],
)
def test_a_key_with_no_effect_draws_a_warning(document, expected):
    with pytest.warns(AnyzeroWarning, match=expected):
        parse_config(document)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "document",
    [
        {"amp": {"enabled": "auto", "opt_level": "auto"}},
        {"amp": False, "sparse_attention": {"enabled": False, "mode": "fixed"}},
        {"bf16": {"enabled": False, "bf16_master_weights_and_grads": True}},
        {"tensor_parallel": {"autotp_size": 1}, "quantization": {"subchannel": {}}},
        {"zero_optimization": {"zenflow": False, "zero_quantized_gradients": False}},
        {"comet": {"enabled": False}, "csv_monitor": {"job_name": "/unused"}},
        {"zero_optimization": {"zero_hpz_partition_size": 8, "mics_shard_size": 4}},
        {"autotuning": {"enabled": False}, "aio": {"use_gds": False, "block_size": 0}},
        {"compile": {"deepcompile": False, "double_buffer": True}, "pipeline": {"stages": "auto"}},
        {"hybrid_engine": {"enabled": True, "inference_tp_size": 1, "enable_cuda_graph": False}},
        {"checkpoint": {"writer": None, "load_universal": True}, "sparse_gradients": False},
        {"data_efficiency": {"enabled": False, "data_routing": {"enabled": False}}},
    ],
)
def test_a_hint_or_a_feature_that_is_switched_off_is_never_refused(document):
    parse_config(document)


@pytest.mark.parametrize(
    ("path", "value", "system"),
    [
        ("activation_checkpointing.profile", True, "timing each checkpoint"),
        ("aio", {"use_gds": True}, "GPUDirect Storage"),
        ("autotuning.max_train_batch_size", 64, "tuning the global batch"),
        ("checkpoint.writer", {"type": "fast"}, "the FastPersist writer"),
        ("compile", {"deepcompile": True}, "DeepCompile"),
        ("compile", {"passes": ["z3"]}, "DeepCompile"),
        ("datastates_ckpt", {}, "DataStates"),
        ("disable_python_gc", True, "managing garbage collection"),
        ("dump_state", True, "printing the engine's state"),
        ("eigenvalue", {"enabled": True}, "measuring eigenvalues"),
        ("graph_harvesting", True, "graph harvesting"),
        ("hybrid_engine.enable_cuda_graph", True, "graph capture"),
        ("hybrid_engine.inference_tp_size", 2, "tensor parallelism"),
        ("memory_breakdown", True, "logging each phase's memory"),
        ("nebula", {"enabled": True}, "Nebula"),
        ("zero_optimization.enable_sanity_checks", True, "comparing ranks' inputs"),
        ("zero_optimization.offload_optimizer.super_offload", True, "SuperOffload"),
        ("zero_optimization.reflow", {}, "Reflow"),
    ],
)
def test_a_missing_system_that_leaves_the_result_alone_draws_one_warning(path, value, system):
    for key in reversed(path.split(".")):
        value = {key: value}
    with pytest.warns(AnyzeroWarning, match=f"'{path}' has no effect: {system} is not") as caught:
        parse_config(value)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_trls_dotted_keys_are_ignored_in_silence_as_deepspeed_ignores_them():
    nested = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 7}}
    dotted = {
        "zero_optimization.reduce_bucket_size": 1024,
        "zero_optimization.stage3_param_persistence_threshold": 320,
        "zero_optimization.stage3_prefetch_bucket_size": 921.6,
    }
    assert parse_config(nested | dotted).zero_optimization == parse_config(nested).zero_optimization


def batch_sizes(total, micro, steps, ranks):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return BatchSizes.resolve(
        parse_config(dict(zip(keys, (total, micro, steps), strict=True))), ranks
    )


@given(*[st.integers(1, 9)] * 3)
def test_any_two_batch_sizes_give_the_third(micro, steps, ranks):
    total = micro * steps * ranks
    for known in [
        (total, micro, steps),
        (None, micro, steps),
        (total, "auto", steps),
        (total, micro, None),
    ]:
        assert batch_sizes(*known, ranks) == BatchSizes(total, micro, steps, ranks)
    assert batch_sizes(total, None, None, ranks) == BatchSizes(total, micro * steps, 1, ranks)
    assert batch_sizes(None, micro, None, ranks) == BatchSizes(micro * ranks, micro, 1, ranks)


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ((32, 4, 2), r"train_batch_size is 32.* 4 \* 2 \* 3 = 24"),
        ((8, None, None), r"train_batch_size is 8.* 2 \* 1 \* 3 = 6"),
        ((2, 4, None), r"train_batch_size is 2.* 4 \* 1 \* 3 = 12"),
        ((None, "auto", 2), "must give train_batch_size or"),
    ],
)
def test_batch_sizes_that_disagree_show_the_arithmetic(known, expected):
    with pytest.raises(ConfigError, match=expected):
        batch_sizes(*known, ranks=3)
