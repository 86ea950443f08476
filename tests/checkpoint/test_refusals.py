"""Bad input is refused on every rank, by name, and changes nothing."""

import os
import warnings
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.checkpoint.format.manifest import VERSION
from anyzero.errors import AnyzeroError, CommunicationError
from anyzero.mesh._torch_private import store_of
from anyzero.zero import GatheredParameters
from tests.checkpoint.models import batch, new_model
from tests.checkpoint.support import (
    MANIFEST,
    assert_identical,
    flip,
    new_engine,
    on_rank_zero,
    refusal,
    rewrite_manifest,
    sgd,
    state_of,
    train,
    warns_on_rank_zero,
)
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks

DAMAGES = [
    lambda path: path.unlink(),
    lambda path: os.truncate(path, path.stat().st_size - 2),
    lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    lambda path: flip(path, 20),
    lambda path: flip(path, -9),
]


def damaged_files(folder):
    engine = new_engine()
    for tag in ("oldest", "older", "newest"):
        train(engine, 1).save_checkpoint(folder, tag)
    on_rank_zero(lambda: flip(next(folder.glob("older/*rank1-model*")), -1))
    before = state_of(train(engine, 1))
    files = sorted((folder / "newest").iterdir())
    assert len(files) == 5
    for path in files:
        intact = on_rank_zero(path.read_bytes)
        for damage in DAMAGES:
            on_rank_zero(damage, path)
            message = refusal(engine.load_checkpoint, folder)
            assert str(path) in message
            assert f"{folder / 'oldest'} is intact" in message
            on_rank_zero(path.write_bytes, intact)
    assert_identical(state_of(engine), before)
    engine.load_checkpoint(folder)
    assert engine.global_steps == 3


def another_model_or_optimizer(folder):
    source = train(new_engine(), 1)
    source.save_checkpoint(folder)
    model = new_model(depth=3)
    del model.gain
    model.head.weight = nn.Parameter(torch.zeros(37, 19))
    engine = new_engine(model=model)
    before = state_of(engine)
    message = refusal(engine.load_checkpoint, folder)
    assert "Missing from it: blocks.2.norm.weight, " in message
    assert "Not in the model: gain." in message
    assert_identical(state_of(engine), before)
    engine.load_checkpoint(folder, load_module_strict=False)
    assert_identical(weights_of(engine)["head.weight"], weights_of(source)["embed.weight"])
    assert_identical(weights_of(engine)["blocks.2.up.bias"], before["weights"]["blocks.2.up.bias"])
    engine.save_checkpoint(folder, "untied", save_latest=False)
    assert "embed.weight and head.weight" in refusal(source.load_checkpoint, folder, "untied")

    wider = new_engine(model=new_model(width=20))
    message = refusal(wider.load_checkpoint, folder, load_module_strict=False)
    assert "table is [19] there and [20] here" in message
    assert "embed.weight is [37, 19] there and [37, 20] here" in message
    engine = new_engine(optimizer=sgd, seed=1)
    before = state_of(engine)
    assert "load_optimizer_states=False" in refusal(engine.load_checkpoint, folder)
    assert_identical(state_of(engine), before)


def tags_and_the_latest_file(folder):
    engine, root = new_engine(), folder / "run"
    with warns_on_rank_zero("no checkpoint to load"):
        assert engine.load_checkpoint(root) == (None, None)
    for tag in ["../out", str(folder / "out"), "a/b", "..", "", "a\nb", " a", "x" * 300]:
        assert "one folder" in refusal(engine.save_checkpoint, root, tag)
        assert "one folder" in refusal(engine.load_checkpoint, root, tag)
    assert "cannot be 'latest'" in refusal(engine.save_checkpoint, root, "latest")
    assert list(folder.iterdir()) == []
    engine.save_checkpoint(root, "é [1]*", save_latest=False)
    with warns_on_rank_zero("It has é [1]*"):
        assert engine.load_checkpoint(root) == engine.load_checkpoint(root, "other") == (None, None)
    engine.save_checkpoint(folder, "out")
    for text in ["é [1]*\n", "\ufeffé [1]*\r\n", " é [1]*/ \n\n"]:
        on_rank_zero((root / "latest").write_bytes, text.encode())
        assert engine.load_checkpoint(root)[0] == str(root / "é [1]*")
    for text in ["../out", str(folder / "out"), "", "gone"]:
        on_rank_zero((root / "latest").write_text, text)
        assert str(root / "latest") in refusal(engine.load_checkpoint, root)


def first_file(content):
    return next(iter(content["files"].values()))


def enlarge(content):
    content["tensors"]["weights/gain"]["shape"] = [1 << 45]


FORGERIES = {
    "Upgrade anyzero": lambda content: content.update(version=VERSION + 1, files="elsewhere"),
    "pattern": lambda content: content["files"].update({"../a.safetensors": first_file(content)}),
    "35184372088832 elements": enlarge,
    "do not fit": lambda content: first_file(content)["pieces"][0].update(stop=1 << 50),
    "header_bytes": lambda content: first_file(content).update(header_bytes=1 << 50),
    "lacks the tensor": lambda content: content["parameters"][0].update(weights="other"),
    "lacks the tensor 'gone'": lambda content: content["ranks"][0].update(client="gone"),
    "no checkpoint holds": lambda content: content["tensors"]["weights/gain"].update(dtype="load"),
}


def forged_manifests(folder):
    engine = new_engine()
    engine.save_checkpoint(folder, "a")
    path = folder / "a" / MANIFEST
    intact = path.read_bytes()
    for expected, change in FORGERIES.items():
        on_rank_zero(rewrite_manifest, folder / "a", change)
        message = refusal(engine.load_checkpoint, folder)
        assert expected in message, message
        assert str(path) in message
        on_rank_zero(path.write_bytes, intact)
    on_rank_zero(path.write_text, "[" * 100_000)
    assert "is damaged" in refusal(engine.load_checkpoint, folder)
    on_rank_zero(os.truncate, path, 1 << 40)
    assert "larger than" in refusal(engine.load_checkpoint, folder)
    on_rank_zero(path.unlink)


def objects_in_the_client_state(folder):
    engine = train(new_engine(), 1)
    client = {"ratio": [Fraction(1, 3)] if dist.get_rank() else []}
    with warns_on_rank_zero("client_state['ratio'][0], of type Fraction, is saved as a pickle"):
        engine.save_checkpoint(folder, client_state=client)
    before = state_of(train(engine, 1))
    message = refusal(engine.load_checkpoint, folder)
    assert "allow_pickle=True" in message
    assert "ANYZERO_ALLOW_PICKLE=1" in message
    assert_identical(state_of(engine), before)
    assert engine.load_checkpoint(folder, allow_pickle=True)[1] == client
    os.environ["ANYZERO_ALLOW_PICKLE"] = "1"
    assert engine.load_checkpoint(folder)[1] == client
    unsavable = {"f": (lambda: 0) if dist.get_rank() else None}
    assert "client_state['f']" in refusal(engine.save_checkpoint, folder, "b", unsavable)
    assert not (folder / "b").exists()


def ranks_that_disagree(folder):
    engine = new_engine(checkpoint={"tag_validation": "Fail"})
    with pytest.raises(ValueError, match="save_dir is None"):
        engine.save_checkpoint(None if dist.get_rank() else folder)
    with pytest.raises(CommunicationError, match=r"tag='t0'.*tag='t1'"):
        engine.save_checkpoint(folder, f"t{dist.get_rank()}")
    engine.backward(engine(batch(0)))
    with pytest.raises(CommunicationError, match=r"save_checkpoint.*step"):
        engine.step() if dist.get_rank() else engine.save_checkpoint(folder)
    assert list(folder.iterdir()) == []
    message = refusal(engine.save_checkpoint, folder / f"host{dist.get_rank()}")
    assert "use_node_local_storage" in message


def save_under_different_tags(folder):
    engine, other = train(new_engine(), 1), new_engine(checkpoint={"tag_validation": "IGNORE"})
    with warns_on_rank_zero("rank 1 gave 't1'"):
        engine.save_checkpoint(folder, f"t{dist.get_rank()}")
    other.load_checkpoint(folder)
    assert_identical(state_of(other), state_of(engine))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        other.save_checkpoint(folder, f"u{dist.get_rank()}")


def test_unless_told_to_fail_a_save_takes_rank_zeros_tag(tmp_path):
    run_ranks(2, save_under_different_tags, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["t0", "u0"]


def open_the_store_to_every_user():
    """The ranks go on exchanging messages through its file when they become another user."""
    store = store_of(dist.group.WORLD)
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if isinstance(store, dist.FileStore):
        Path(store.path).parent.chmod(0o711)
        Path(store.path).chmod(0o666)


def a_folder_that_cannot_be_written(folder):
    engine = new_engine()
    engine.save_checkpoint(folder / "run", "a")
    assert "Not a directory" in refusal(engine.save_checkpoint, folder / "run/latest/deeper")
    kept = {path: path.read_bytes() for path in folder.glob("run/a/*")}
    on_rank_zero(os.chmod, folder / "run/a", 0o555)
    if os.geteuid() == 0:  # root may write anywhere
        open_the_store_to_every_user()
        os.seteuid(65534)
    try:
        assert "Permission denied" in refusal(train(engine, 1).save_checkpoint, folder / "run", "a")
    finally:
        os.seteuid(os.getuid())
    assert {path: path.read_bytes() for path in folder.glob("run/a/*")} == kept


def a_deepspeed_folder(folder):
    root = folder / "old run"
    (root / "step5").mkdir(parents=True, exist_ok=True)
    (root / "step5/mp_rank_00_model_states.pt").touch()
    on_rank_zero((root / "latest").write_text, "step5")
    command = f"anyzero checkpoint import '{root}' '{root}-anyzero' --tag=step5"
    assert command in refusal(new_engine().load_checkpoint, root)


def the_state_dict_of_a_sharded_model(folder):
    from safetensors.torch import save_file

    engine, path = new_engine(), folder / str(dist.get_rank())
    whole, before = new_model(seed=1).state_dict(), weights_of(engine)
    for take in (engine.state_dict, engine.module.state_dict, engine.module_state_dict):
        torch.save(take(), path)  # which gathers
        saved = {name.removeprefix("module."): value for name, value in torch.load(path).items()}
        assert saved.keys() == whole.keys()
        assert_identical({name: saved[name] for name in before}, before)
    with pytest.raises(AnyzeroError, match="GatheredParameters"):
        save_file({"weight": engine.module.state_dict()["embed.weight"]}, path)
    client = {"model": engine.module.state_dict()}
    assert "GatheredParameters" in refusal(engine.save_checkpoint, folder, client_state=client)
    with pytest.raises(RuntimeError, match=r"embed\.weight"):
        engine.module.load_state_dict(whole)
    assert_identical(weights_of(engine)["embed.weight"], before["embed.weight"])
    engine.load_module_state_dict({"module": whole})
    with GatheredParameters(engine.parameters()):
        assert_identical(engine.module_state_dict(), whole)
        assert "blocks.0.up.weight" not in engine.module_state_dict(exclude_frozen_parameters=True)


@pytest.mark.parametrize(
    "situation",
    [
        damaged_files,
        another_model_or_optimizer,
        tags_and_the_latest_file,
        forged_manifests,
        objects_in_the_client_state,
        ranks_that_disagree,
        a_folder_that_cannot_be_written,
        a_deepspeed_folder,
        the_state_dict_of_a_sharded_model,
    ],
)
def test_refusing(tmp_path, situation):
    run_ranks(2, situation, tmp_path)


def load_a_whole_state_dict():
    engine = new_engine()
    before = weights_of(engine)
    with pytest.raises(AnyzeroError, match="GatheredParameters"):
        engine.module.load_state_dict(new_model(seed=1).state_dict())
    assert_identical(weights_of(engine), before)


def test_load_state_dict_on_a_sharded_model_names_the_cure_and_changes_nothing():
    run_ranks(2, load_a_whole_state_dict)
