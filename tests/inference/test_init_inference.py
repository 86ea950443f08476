"""`init_inference` on a model that stays whole: its keys, dtypes and checkpoints."""

import argparse
import copy
import json
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, CheckpointError, ConfigError
from tests.inference.support import assert_answers_as, new_model, prompt
from tests.support.ranks import run_alone
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

init = partial(anyzero.init_inference, dtype="fp32")


def untied_state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def wrap_with_no_process_group():
    engine = init(model := new_model())
    assert engine.module is model and not (model.training or engine.is_compiled)
    assert_answers_as(engine, new_model())
    assert not dist.is_initialized()


def test_it_wraps_the_model_and_needs_no_process_group():
    run_alone(wrap_with_no_process_group)


def casts_as_module_to_does():
    assert_same_state(anyzero.init_inference(new_model()).module, new_model().half())
    for name in (torch.bfloat16, "bf16", "torch.bfloat16", "bfloat"):
        assert_same_state(init(new_model(), dtype=name).module, new_model().bfloat16())
    assert_same_state(init(new_model().half()).module, new_model().half().float())
    assert_same_state(init(new_model().bfloat16(), dtype=None).module, new_model().bfloat16())
    with pytest.warns(AnyzeroWarning, match="Pass dtype=torch.bfloat16"):
        anyzero.init_inference(new_model().bfloat16())


def keeps_a_buffer_that_was_wider_than_the_weights():
    model = new_model().bfloat16()
    model.positions = new_model().positions
    assert init(model, dtype="fp16").positions.dtype == torch.float32
    assert model.head.weight is model.embed.weight and model.head.weight.dtype == torch.float16


def keeps_the_scales_of_an_fp8_weight():
    layer, scales = nn.Linear(2, 2), torch.tensor([1.2345e-6])
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
    layer.weight_scale_inv = nn.Parameter(scales.clone())
    init(layer, dtype="fp16", keep_module_on_host=True)
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.float8_e4m3fn, torch.float16)
    assert torch.equal(layer.weight_scale_inv, scales)


def doubled(layer, inputs):
    return 2 * nn.Linear.forward(layer, inputs)


def copy_a_compiled_model():
    patched, inputs = nn.Linear(2, 2), torch.ones(2)
    patched.forward = partial(doubled, patched)  # as accelerate's hooks do
    for layer in (patched, nn.Linear(2, 2)):
        expected = layer(inputs)
        init(layer).compile("eager")
        copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        nn.init.zeros_(layer.weight)
        assert all(torch.equal(other(inputs), expected) for other in copies)


def test_a_copy_of_a_compiled_model_has_the_forward_that_was_compiled():
    run_alone(copy_a_compiled_model)


def takes_deepspeeds_keys(folder):
    defaults = anyzero.default_inference_config()
    assert (defaults["dtype"], defaults["max_out_tokens"]) == (torch.float16, 1024)
    assert defaults["tensor_parallel"]["tp_size"] == 1
    (folder / "config.json").write_text('{"dtype": "half", "tp": {"tp_size": 1}, "_note": 1}')
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for config in (defaults, folder / "config.json", str(folder / "config.json")):
            assert anyzero.init_inference(new_model(), config).positions.dtype == torch.float16
        old = {"mp_size": 1, "replace_method": "auto", "moe": False, "max_tokens": 2, "mpu": None}
        engine = init(new_model(), {"dtype": "fp32"}, injection_dict={nn.Linear: "up"}, **old)
    assert_answers_as(engine, new_model())
    with pytest.warns(AnyzeroWarning, match="no effect at stage 0"):
        init(new_model(), zero={"offload_param": {"device": "cpu"}})


def times_each_call():
    engine = init(new_model())
    with pytest.raises(AnyzeroError, match="profile_model_time"):
        engine.model_times()
    engine.profile_model_time()
    engine.generate(prompt(), 4)
    assert [time > 0 for time in engine.model_times()] == [True] * 4
    assert engine.model_times() == []


BAD_SETTINGS = {
    "give the sizes \\[2, 4\\]": {"tp": {"tp_size": 2}, "mp_size": 4},
    "does not divide the job's": {"mp_size": 3},
    "which has none of get_data_parallel_group": {"mpu": object()},
    "training_mp_size asks for joining": {"training_mp_size": 2},
    "injection_policy names 'dwn'": {"mp_size": 2, "injection_policy": {nn.Linear: "dwn"}},
    "moe.ep_size and ep_size give": {"moe": {"ep_size": 2}, "ep_size": 4},
    "does not go with a split model": {"ep_size": 2, "keep_module_on_host": True},
    "asks for quantised activations": {"quant": {"activation": {"num_bits": 4}}},
    "save_mp_checkpoint_path asks for": {"save_mp_checkpoint_path": "out"},
    "no key 'checkpont'. Did you mean 'checkpoint'": {"checkpont": "weights"},
    "Did you mean 'tensor_parallel.tp_size'": {"tp": {"tpsize": 2}},
    "Did you mean 'zero'": {"zero_optimization": {"stage": 3}},
    "tp is another name for tensor_parallel": {"tp": {}, "tensor_parallel": {}},
    "dtype is 'fp64': it should be fp16, bf16, fp32 or int8": {"dtype": "fp64"},
    "zero.stage is 4": {"zero": {"stage": 4}},
    "checkpoint is 3: it should be a path": {"checkpoint": 3},
    "Use zero.offload_param": {"zero": {"stage": 3}, "keep_module_on_host": True},
    "dtype is 'bf16' in config=, and 'fp16'": {"config": {"dtype": "bf16"}, "dtype": "fp16"},
}


def refuses_bad_settings_and_changes_nothing():
    model = new_model()
    for message, settings in BAD_SETTINGS.items():
        with pytest.raises(ConfigError, match=message):
            anyzero.init_inference(model, **settings)
    assert_same_state(model, new_model())
    with pytest.raises(ConfigError, match="pass the model inside it"):
        init(print)


def checkpoints_in(folder):
    state = untied_state(new_model())
    halves = dict(list(state.items())[::2]), dict(list(state.items())[1::2])
    for name in ("hub", "shards", "listed"):
        (folder / name).mkdir()
    del state["head.weight"]
    save_file(state, folder / "hub" / "model.safetensors")
    torch.save({"module": new_model().state_dict(), "epoch": 3}, folder / "wrapped.pt")
    torch.save({f"module.{n}": t for n, t in state.items()}, folder / "ddp.bin")
    torch.save(state, folder / "old.bin", _use_new_zipfile_serialization=False)
    for number, half in enumerate(halves):
        save_file(half, folder / "shards" / f"{number}.safetensors")
        torch.save(half, folder / "listed" / f"{number}.bin")
    index = {"weight_map": {n: f"{i}.safetensors" for i, half in enumerate(halves) for n in half}}
    (folder / "shards" / "model.safetensors.index.json").write_text(json.dumps(index))
    listing = {"type": "ds_model", "checkpoints": ["0.bin", "1.bin"], "version": 1.0}
    (folder / "listed" / "files.json").write_text(json.dumps(listing))
    paths = "hub hub/model.safetensors wrapped.pt ddp.bin old.bin shards listed/files.json".split()
    return [
        *({"checkpoint": folder / path} for path in paths),
        {"checkpoint": listing, "base_dir": str(folder / "listed")},
        {"checkpoint": listing | {"base_dir": str(folder / "listed")}},
        {"ckpt_config": {"checkpoint_dir": str(folder / "hub")}},
    ]


def loads_each_kind_of_file(folder):
    warnings.simplefilter("error", AnyzeroWarning)
    for settings in checkpoints_in(folder):
        for device in ("cpu", "meta"):
            model = init(new_model(seed=1, device=device), **settings).module
            assert_same_state(model, new_model())
            assert model.head.weight is model.embed.weight
    half = init(new_model(device="meta"), dtype="bf16", checkpoint=folder / "hub")
    assert_same_state(half.module, new_model().bfloat16())
    warnings.resetwarnings()


class WithExtraState(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def loads_extra_state_and_warns_of_what_is_left_over(folder):
    saved = WithExtraState(2, 2)
    saved.note = {"scale": 3}
    torch.save(saved.state_dict() | {"spare": torch.ones(1)}, folder / "extra.pt")
    with pytest.warns(AnyzeroWarning, match="no use for: spare"):
        engine = init(WithExtraState(2, 2, device="meta"), checkpoint=folder / "extra.pt")
    assert engine.note == {"scale": 3} and torch.equal(engine.weight, saved.weight)


def refuses_a_checkpoint_that_does_not_fit(folder):
    state, path = untied_state(new_model()), folder / "bad.safetensors"
    up = state["blocks.0.up.weight"]
    changes = {
        "Missing from it: blocks.0.up.weight.": {"blocks.0.up.weight": None},
        "Missing from it: positions": {"positions": None},
        r"blocks.0.up.weight is \[19, 39\] there": {"blocks.0.up.weight": up.T.contiguous()},
        "Quantised only there": {"blocks.0.up.weight": up.to(torch.float8_e4m3fn)},
        "different there: embed.weight and head.weight": {"head.weight": -state["head.weight"]},
    }
    model = new_model(seed=1)
    for message, change in changes.items():
        save_file({n: t for n, t in (state | change).items() if t is not None}, path)
        with pytest.raises(CheckpointError, match=message):
            init(model, dtype="fp16", checkpoint=path)
    assert_same_state(model, new_model(seed=1))


def refuses_files_that_it_cannot_use(folder):
    save_file(untied_state(new_model()), cut := folder / "cut.safetensors")
    cut.write_bytes(cut.read_bytes()[:-1])
    torch.save({"args": argparse.Namespace()}, folder / "objects.pt")
    torch.save([torch.ones(1)], folder / "list.pt")
    torch.save(untied_state(new_model()), whole := folder / "whole.pt")
    (folder / "cut.pt").write_bytes(whole.read_bytes()[:2000])
    (folder / "empty").mkdir()
    checkpoints = {
        "cut short": cut,
        "could run its code": folder / "objects.pt",
        "not a state dict": folder / "list.pt",
        "torch cannot read it": folder / "cut.pt",
        "No such file": folder / "absent.bin",
        "give the file itself": folder / "empty",
        "must list its files": {"type": "ds_model"},
        "List each part of the model once": {"checkpoints": [str(whole)] * 2},
        "split for tensor parallelism": {"type": "Megatron", "checkpoints": ["0.pt", "1.pt"]},
    }
    for message, checkpoint in checkpoints.items():
        with pytest.raises(CheckpointError, match=message):
            init(new_model(), checkpoint=checkpoint)


def leaves_nothing_on_the_meta_device(folder):
    torch.save(new_model().state_dict(), folder / "weights.pt")
    model = new_model(device="meta")
    with pytest.raises(ConfigError, match=r"embed\.weight is on the meta device.*checkpoint="):
        init(model)
    model.register_buffer("unsaved", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(ConfigError, match=r"unsaved is on the meta device.*init_empty_weights"):
        init(model, checkpoint=folder / "weights.pt")


def test_a_whole_model(subtests, tmp_path):
    plain = [
        casts_as_module_to_does,
        keeps_a_buffer_that_was_wider_than_the_weights,
        keeps_the_scales_of_an_fp8_weight,
        times_each_call,
        refuses_bad_settings_and_changes_nothing,
    ]
    with_files = [
        takes_deepspeeds_keys,
        loads_each_kind_of_file,
        loads_extra_state_and_warns_of_what_is_left_over,
        refuses_a_checkpoint_that_does_not_fit,
        refuses_files_that_it_cannot_use,
        leaves_nothing_on_the_meta_device,
    ]
    scenarios = [*plain, *(partial(function, tmp_path) for function in with_files)]
    run_scenarios(subtests, partial(run_on, "shm", 1), scenarios)


def moves_to_the_device(folder):
    torch.save(new_model().state_dict(), folder / "weights.pt")
    for model in (new_model(seed=1), new_model(device="meta")):
        engine = init(model, checkpoint=folder / "weights.pt")
        assert {tensor.device.type for tensor in model.state_dict().values()} == {"sim"}
        assert_answers_as(engine, new_model())
    assert init(new_model(), keep_module_on_host=True).embed.weight.is_cpu


def names_a_dtype_that_the_device_lacks():
    with pytest.raises(AnyzeroError, match=r"has no torch\.bfloat16"):
        init(new_model(), dtype="bf16")


def test_on_a_device(subtests, tmp_path):
    scenarios = [partial(moves_to_the_device, tmp_path), names_a_dtype_that_the_device_lacks]
    run_scenarios(
        subtests, partial(run_on, "sim", 1), scenarios, env={"ANYZERO_SIM_WITHOUT": "bf16"}
    )
