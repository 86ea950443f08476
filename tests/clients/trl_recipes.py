"""The ways of using TRL that are compared with DDP, as plain data. It imports no client."""

from dataclasses import dataclass, field

from tests.clients.support import ACCUMULATION, BATCH, MICRO, RANKS

TRAINERS = ["SFT", "DPO", "GRPO", "RLOO", "KTO", "Reward"]
STEPS, SAVE_EVERY, KILL_AFTER = 4, 2, 3
OPTIONS = {
    "use_cpu": True,
    "max_steps": STEPS,
    "per_device_train_batch_size": MICRO,
    "per_device_eval_batch_size": BATCH // RANKS,
    "gradient_accumulation_steps": ACCUMULATION,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.1,
    "logging_steps": 1,
    "save_steps": SAVE_EVERY,
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class Recipe:
    trainer: str
    options: dict = field(default_factory=dict)
    """For the trainer's config, besides `OPTIONS`."""
    model: str = "untied"
    """A folder that `trl_job.write_inputs` makes."""
    lora: bool = False
    quantised: bool = False
    reward_model: bool = False
    offloaded: bool = False


_EIGHT_BITS = {"optim": "adamw_bnb_8bit"}


def _main_recipes():
    for trainer in TRAINERS:
        # GRPO alone has no reference model by default.
        options = {"beta": 0.04} if trainer == "GRPO" else {}
        yield trainer.lower(), Recipe(trainer, options)
        yield f"{trainer.lower()}-lora", Recipe(trainer, options, lora=True)
    yield "sft-qlora", Recipe("SFT", lora=True, quantised=True)
    yield "sft-8bit-adam", Recipe("SFT", _EIGHT_BITS)


MAIN = dict(_main_recipes())

_SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
_PRECOMPUTED = {"precompute_ref_log_probs": True}
_UNGATHERED = {"ds3_gather_for_generation": False}
_REENTRANT = {
    "activation_checkpointing_kwargs": {"use_reentrant": True},
    "ddp_find_unused_parameters": False,
}
# The highest loss, so that the best checkpoint is not the last.
_BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
VARIANTS = {
    "sft-tied": Recipe("SFT", model="tied"),
    "sft-best-model": Recipe("SFT", _BEST),
    "sft-lora-reentrant": Recipe("SFT", _REENTRANT, lora=True),
    "dpo-synced": Recipe("DPO", _SYNCED),
    "dpo-precomputed": Recipe("DPO", _PRECOMPUTED),
    "dpo-lora-precomputed": Recipe("DPO", _PRECOMPUTED, lora=True),
    "dpo-from-adapter": Recipe("DPO", model="adapter"),
    "grpo-defaults": Recipe("GRPO", model="tied"),
    "grpo-synced": Recipe("GRPO", {"beta": 0.04, **_SYNCED}),
    "grpo-synced-offloaded": Recipe("GRPO", {"beta": 0.04, **_SYNCED}, offloaded=True),
    "grpo-ungathered": Recipe("GRPO", {"beta": 0.04, **_UNGATHERED}),
    "grpo-lora-ungathered": Recipe("GRPO", {"beta": 0.04, **_UNGATHERED}, lora=True),
    "grpo-two-iterations": Recipe("GRPO", {"num_iterations": 2}),
    "grpo-reward-model": Recipe("GRPO", reward_model=True),
}

# bf16 is TRL's default. DDP then keeps fp32 weights and autocasts, so results are only close.
IN_BF16 = {
    "dpo-bf16": Recipe("DPO", {"bf16": True}),
    "sft-qlora-bf16": Recipe("SFT", {"bf16": True}, lora=True, quantised=True),
    "grpo-lora-bf16": Recipe("GRPO", {"bf16": True, "beta": 0.04}, lora=True),
}
# With no sum over micro-batches and no norm, two ranks' gradients have the same bits as DDP's.
_UNROUNDED = {"gradient_accumulation_steps": 1, "max_grad_norm": 0.0}
EXACT = {"sft-8bit-adam-exact": Recipe("SFT", _EIGHT_BITS | _UNROUNDED)}
RECIPES = MAIN | VARIANTS | IN_BF16 | EXACT
