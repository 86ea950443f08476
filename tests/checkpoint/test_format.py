"""The format: as the docs specify it, and as every later release must read each version."""

import json
import shutil
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from anyzero.checkpoint.format.values import Decoder, Encoder
from anyzero.errors import CheckpointError
from tests.checkpoint import boxed_model
from tests.checkpoint.support import MANIFEST, assert_identical, flip, new_engine
from tests.cli.commands import invoke
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks

VERSION_1 = Path(__file__).parent / "version-1"
"""`save_sample` wrote it on two ranks. Never write it again: add a folder for a new version."""
VERSION_2 = Path(__file__).parent / "version-2"
"""`save_split_sample` wrote it on four ranks."""

CLIENT_STATE = {
    "scalars": [None, True, 1 << 70, -0.0, float("-inf"), 2j, "é\ud800", b"\xff"],
    "containers": [(1,), {2}, frozenset({3}), {(4,): 5}, OrderedDict(a=6), Counter([7])],
    "torch": [torch.Size([1]), torch.bfloat16, torch.device("cuda", 1)],
    "tensors": [torch.tensor(0.1), torch.tensor([[True]]), torch.ones(1, dtype=torch.complex128)],
    "numpy": [np.float32(0.1), np.arange(3, dtype=np.uint32)],
}


def sample_model():
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5, affine=False), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).cos().view(parameter.shape)
    return model


def sample_optimizer(model):
    return torch.optim.AdamW([model[0].weight, model[2].bias], lr=0.1, eps=0.1)


def sample_loss(model):
    return model(torch.arange(20.0).sin().view(4, 5)).square().mean()


def step(engine):
    engine.backward(sample_loss(engine))
    engine.step()


def save_sample(folder):
    engine = new_engine(3, sample_model(), sample_optimizer)
    step(engine)
    engine.save_checkpoint(folder, client_state=CLIENT_STATE)


def resume_sample(folder):
    engine = new_engine(1, sample_model(), sample_optimizer)
    assert repr(engine.load_checkpoint(folder)[1]) == repr(CLIENT_STATE)
    step(engine)
    step(engine)
    return weights_of(engine) | dict(engine.module.named_buffers())


def sample_reference(steps):
    model = sample_model()
    optimizer = sample_optimizer(model)
    for _ in range(steps):
        optimizer.zero_grad()
        sample_loss(model).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.8
    return dict(model.named_parameters()) | dict(model.named_buffers())


def test_a_checkpoint_of_version_1_resumes():
    torch.testing.assert_close(run_ranks(1, resume_sample, VERSION_1)[0], sample_reference(3))


def save_split_sample(folder):
    engine = boxed_model.new_engine({"dp": 2, "tp": 2, "ep": 2}, stage=3)
    boxed_model.train(engine, 1).save_checkpoint(folder)


def resume_split_sample():
    engine = boxed_model.new_engine({"dp": 1}, stage=1, seed=1)
    engine.load_checkpoint(VERSION_2)
    return boxed_model.train(engine, 2).module.state_dict()


def test_a_checkpoint_of_version_2_resumes():
    (state,) = run_ranks(1, resume_split_sample)
    boxed_model.assert_same_state(state, boxed_model.reference(3).state_dict())


def test_the_commands_see_the_unsplit_model(tmp_path):
    text = invoke("checkpoint", "inspect", VERSION_2).output
    assert "block.fused: float32 [14, 6]" in text and "dp 2 x tp 2 x ep 2" in text
    assert invoke("checkpoint", "verify", VERSION_2).exit_code == 0
    assert invoke("export", VERSION_2, tmp_path).exit_code == 0
    state = {k: v for file in tmp_path.glob("*.safetensors") for k, v in load_file(file).items()}
    state["solo._extra_state"] = {"calls": 1}  # which safetensors cannot hold
    boxed_model.assert_same_state(state, boxed_model.reference(1).state_dict())


def read_as_specified(folder):
    """With no code of anyzero's."""
    text = (folder / MANIFEST).read_bytes()
    manifest = json.loads(text)
    assert xxhash.xxh3_64_hexdigest(text.partition(b"\n")[2]) == manifest["checksum"]
    tensors = {
        name: torch.empty(tensor["shape"], dtype=getattr(torch, tensor["dtype"]))
        for name, tensor in manifest["tensors"].items()
    }
    for name, file in manifest["files"].items():
        stored = load_file(folder / name)
        for piece in file["pieces"]:
            data, tensor = stored[piece["tensor"]], tensors[piece["tensor"]].view(-1)
            assert [xxhash.xxh3_64_hexdigest(data.numpy().tobytes())] == piece["checksums"]
            places = torch.arange(len(tensor)).view(tensors[piece["tensor"]].shape)
            if piece.get("box") is not None:
                for dim, runs in enumerate(manifest["split"]["boxes"][piece["box"]]):
                    places = places.index_select(dim, torch.cat([torch.arange(*r) for r in runs]))
            places = places.flatten()[piece["start"] : piece["stop"]]
            in_bytes = tensor.view(torch.uint8).view(len(tensor), -1)
            in_bytes[places] = data.view(torch.uint8).view(len(places), -1)
    return {p["names"][0]: tensors[p["weights"]] for p in manifest["parameters"]}


def test_another_program_reads_what_is_saved_today(tmp_path):
    run_ranks(2, save_sample, tmp_path)
    weights, expected = read_as_specified(tmp_path / "global_step1"), sample_reference(1)
    assert list(weights) == ["0.weight", "0.bias", "2.bias"]
    torch.testing.assert_close(weights, {name: expected[name] for name in weights})


def test_another_program_reads_boxes():
    expected = dict(boxed_model.reference(1).named_parameters())
    torch.testing.assert_close(read_as_specified(VERSION_2 / "global_step1"), expected)


def test_inspect_shows_what_is_there():
    text = invoke("checkpoint", "inspect", VERSION_1).output
    assert "0.weight = 2.weight: float32 [5, 5]" in text
    assert "0.bias: float32 [5], frozen" in text
    facts = json.loads(invoke("checkpoint", "inspect", VERSION_1 / "global_step1", "--json").output)
    assert (facts["ranks"], facts["stage"], facts["global_steps"]) == (2, 3, 1)
    assert facts["bytes"] == sum(path.stat().st_size for path in VERSION_1.rglob("*.safetensors"))


def test_verify_notices_a_changed_byte_wherever_it_is(tmp_path):
    assert invoke("checkpoint", "verify", VERSION_1).exit_code == 0
    for tag in ("intact", "damaged"):
        shutil.copytree(VERSION_1 / "global_step1", tmp_path / tag)
    for path in (tmp_path / "damaged").iterdir():
        size = path.stat().st_size
        for position in {*range(0, size, size // 15), size - 1}:
            flip(path, position)
            done = invoke("checkpoint", "verify", tmp_path, "--tag=damaged")
            assert (done.exit_code, str(path) in done.output) == (1, True)
            assert f"{tmp_path / 'intact'} is intact" in done.output
            flip(path, position)


def round_trip(value):
    encoder = Encoder()
    document = encoder.value(value, "value")
    assert not encoder.pickled
    reader = type("InMemory", (), {"whole": staticmethod(encoder.tensors.__getitem__)})
    return Decoder(reader).value(document)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()


@given(
    st.recursive(
        KEYS | st.floats() | st.complex_numbers(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
        max_leaves=8,
    )
)
def test_plain_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_awkward_tensors_come_back_and_a_cycle_is_refused():
    tensors = [torch.eye(3)[:, 1], torch.ones(1).expand(2, 2), torch.tensor([1j]).conj()]
    tensors += [torch.empty(0, 2), torch.tensor(1e-40, dtype=torch.bfloat16), torch.tensor(1 << 62)]
    assert_identical(round_trip(tensors), tensors)
    tensors.append(tensors)
    with pytest.raises(CheckpointError, match="contains itself"):
        round_trip(tensors)
