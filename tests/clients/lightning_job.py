"""Lightning's Trainer and Fabric on two ranks. Lightning starts the second itself."""

import sys
from fractions import Fraction

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch.utils.data import DataLoader, DistributedSampler

import anyzero
from anyzero.compat import pytorch_lightning as standalone
from anyzero.compat.lightning import AnyzeroAccelerator, AnyzeroFabricStrategy, AnyzeroStrategy
from anyzero.errors import AcceleratorError, CheckpointError
from tests.clients.support import (
    ACCUMULATION,
    ADAM,
    BATCH,
    CLIP,
    MICRO,
    RANKS,
    RESUME_AT,
    STEPS,
    decaying,
    record,
    tokens,
)
from tests.support.models import LanguageModel

HELD_OUT = tokens(8, seed=2)
SETTINGS = {
    "stage-2": {},
    "stage-3": {"stage": 3},
    "stage-3-offload": {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    "stock": {"stage": 3},
    "no-pickle": {"allow_pickle": False},
    "pytorch_lightning": {"stage": 3},
}


def new_model(seed=0):
    torch.manual_seed(seed)
    return LanguageModel(depth=3)


class Steps:
    """An epoch is one step, so that any checkpoint resumes at the right batch."""

    def __init__(self, seed, keeps_object):
        super().__init__()
        self.seed, self.keeps_object, self.net, self.restored = seed, keeps_object, None, None

    def configure_model(self):  # it runs under zero.Init
        self.net = self.net or new_model(self.seed)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
        return [optimizer], [{"scheduler": decaying(optimizer), "interval": "step"}]

    def train_dataloader(self):
        return self.loader(tokens().split(BATCH)[self.current_epoch])

    def test_dataloader(self):
        return self.loader(HELD_OUT)

    def loader(self, rows):
        sampler = DistributedSampler(rows, RANKS, self.global_rank, shuffle=False)
        return DataLoader(rows, batch_size=MICRO, sampler=sampler)

    def training_step(self, batch):
        return self.net(batch)

    def test_step(self, batch):
        self.log("loss", self.net(batch), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = Fraction(1, 3) if self.keeps_object else "plain"

    def on_load_checkpoint(self, checkpoint):
        self.restored = str(checkpoint["mine"])


class Module(Steps, L.LightningModule):
    pass


class StandaloneModule(Steps, pytorch_lightning.LightningModule):
    pass


class PassesForCuda(AnyzeroAccelerator, CUDAAccelerator):
    """It gets the stock strategy past its check, so that all the rest of it runs."""

    def setup(self, trainer):
        pass


class _Numbered(list):
    """The stock strategy wants devices with indexes, which the CPU has not."""

    def __iter__(self):
        return (torch.device("cpu", index) for index in range(len(self)))


def new_trainer(case, folder):
    package, accelerator, strategy = L, AnyzeroAccelerator(), AnyzeroStrategy
    if case == "stock":
        accelerator, strategy = PassesForCuda(), DeepSpeedStrategy
    elif case == "pytorch_lightning":
        package, strategy = pytorch_lightning, standalone.AnyzeroStrategy
        accelerator = standalone.AnyzeroAccelerator()
    elif case == "stage-2":
        accelerator = "cpu"
    strategy = strategy(**SETTINGS[case])
    strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 100
    saver = ModelCheckpoint if package is L else pytorch_lightning.callbacks.ModelCheckpoint
    trainer = package.Trainer(
        accelerator=accelerator,
        devices=RANKS,
        strategy=strategy,
        max_epochs=STEPS,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=CLIP,
        reload_dataloaders_every_n_epochs=1,
        callbacks=saver(folder, "{step}", every_n_epochs=RESUME_AT, save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    if case == "stock":
        strategy.parallel_devices = _Numbered(strategy.parallel_devices)
    return trainer


def fit(case):
    kind = StandaloneModule if case == "pytorch_lightning" else Module
    has_object = case == "stage-3"
    trainer, module = new_trainer(case, f"{case}/first"), kind(0, has_object)
    trainer.fit(module)
    trainer.save_checkpoint(f"{case}/after-teardown")
    losses = trainer.test(module, verbose=False)

    trainer, module = new_trainer(case, f"{case}/second"), kind(1, has_object)
    trainer.fit(module, ckpt_path=f"{case}/first/step={RESUME_AT}.ckpt")
    last = f"step={STEPS}.ckpt"
    tester = new_trainer(case, f"{case}/third")
    losses += tester.test(kind(2, has_object), ckpt_path=f"{case}/second/{last}", verbose=False)

    if trainer.is_global_zero:
        sources = {"exported": "after-teardown", "resumed": f"second/{last}"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ANYZERO_ALLOW_PICKLE", str(int(has_object)))
            for name, source in sources.items():
                convert_zero_checkpoint_to_fp32_state_dict(f"{case}/{source}", f"{case}/{name}.pt")
    record(case, losses=[entry["loss"] for entry in losses], restored=module.restored)


def refusals():
    pickled, errors = f"stage-3/first/step={RESUME_AT}.ckpt", {}
    for case in ("stock", "no-pickle"):
        with pytest.raises(CheckpointError) as refusal:
            new_trainer(case, "refusals").fit(Module(0, False), ckpt_path=pickled)
        errors[case] = str(refusal.value)
    record("refusals", **errors)


def wrong_devices():
    """For a backend that is not the CPU."""
    with pytest.raises(AcceleratorError, match="must be a number of ranks"):
        L.Trainer(accelerator=AnyzeroAccelerator(), devices=[1], strategy=AnyzeroStrategy())
    with pytest.raises(AcceleratorError) as refusal:
        new_trainer("stage-2", "wrong-devices").fit(Module(0, False))
    record("wrong-devices", error=str(refusal.value))


def fabric_loop(seed, resumes):
    strategy = AnyzeroFabricStrategy(stage=3)
    strategy.config["gradient_clipping"] = CLIP
    strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 100
    fabric = L.Fabric(accelerator=AnyzeroAccelerator(), devices=RANKS, strategy=strategy)
    fabric.launch()
    rank = torch.tensor(float(fabric.global_rank))
    assert (fabric.all_gather(rank).tolist(), fabric.all_reduce(rank).item()) == ([0, 1], 0.5)
    with fabric.init_module():
        model = new_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "step": 0, "mine": Fraction(seed + 1, 3)}
    if resumes:
        fabric.load("fabric/state", state)
        assert (state["step"], state["mine"]) == (RESUME_AT, Fraction(1, 3))
    for batch in tokens().split(BATCH)[state["step"] :]:
        fabric.backward(model(fabric.to_device(batch[fabric.global_rank :: RANKS])))
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        if state["step"] == RESUME_AT:
            fabric.save("fabric/state", state)
    with anyzero.zero.GatheredParameters(model.parameters()):
        if fabric.is_global_zero:
            weights = {name: values.cpu() for name, values in model.state_dict().items()}
            torch.save(weights, f"fabric/{'resumed' if resumes else 'exported'}.pt")


if __name__ == "__main__":
    for case in sys.argv[1:]:
        if case == "fabric":
            fabric_loop(0, resumes=False)
            fabric_loop(1, resumes=True)
            record(case)
        elif case == "refusals":
            refusals()
        elif case == "wrong-devices":
            wrong_devices()
        else:
            fit(case)
