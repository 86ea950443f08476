"""What is public. docs/api.md says the same in words."""

from fnmatch import fnmatchcase

MODULES = (
    "anyzero anyzero.accelerator anyzero.checkpointing anyzero.comm anyzero.conformance "
    "anyzero.errors anyzero.lr_schedules anyzero.ops anyzero.plan anyzero.plugins anyzero.utils "
    "anyzero.utils.zero_to_fp32 anyzero.zero "
    # An object with several names is described under its first, so later paths go last.
    "anyzero.hal.accelerator anyzero.hal.collectives anyzero.hal.host anyzero.hal.ops "
    "anyzero.hal.plugins anyzero.mesh anyzero.serving"
).split()
LIGHTNING_MODULES = ["anyzero.compat.lightning", "anyzero.compat.pytorch_lightning"]

DESPITE_THE_UNDERSCORE = (
    "__init__ __new__ __call__ __iter__ __len__ __getitem__ __bool__ __enter__ "
    "_consolidated_16bit_state_dict _zero3_consolidated_16bit_state_dict"  # Accelerate calls these
).split()

ONLY_THESE_MEMBERS = {
    "engine.optimizer": "add_param_group load_state_dict loss_scale optimizer overflow "
    "param_groups state state_dict step zero_grad",
    "anyzero.lr_schedules.*": "__init__ get_lr get_mom last_batch_iteration load_state_dict "
    "state_dict step get_lr_ratio",
}

_MADE_ONLY_BY_ANYZERO = (
    "anyzero.Engine anyzero.comm.Work anyzero.conformance.* anyzero.ops.IOHandle "
    "anyzero.ops.IORequest anyzero.ops.OpenFile engine.footprint() deepspeed.PipelineEngine"
).split()
_WITHHELD = [
    *(f"{kind}.__init__" for kind in _MADE_ONLY_BY_ANYZERO),
    "*.model_config",  # pydantic's
    "anyzero.ops.IORequest.owners",
    "anyzero.ops.OpenFile.descriptors",
    "deepspeed.PipelineEngine.staged",
    *(f"*.PipelineModule.{name}" for name in ("has_cut_values", "mesh_sizes", "placement")),
    "ANYZERO_LAUNCHER_PORT",  # these pass between anyzero's own processes
    "ANYZERO_MOST_RANKS",
    "ANYZERO_PYTHON",
    "ANYZERO_TRIAL",
    "ANYZERO_WATCH_RANKS",
    "ANYZERO_WORKER_FOLDER",
    "ANYZERO_SIM_*",  # the simulator is not released
]


def is_withheld(name):
    """Whether it is private, although it is spelled as a public name."""
    owner, _, member = name.rpartition(".")
    return any(fnmatchcase(name, pattern) for pattern in _WITHHELD) or any(
        fnmatchcase(owner, pattern) and member not in members.split()
        for pattern, members in ONLY_THESE_MEMBERS.items()
    )
