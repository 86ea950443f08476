"""Every released path under `anyzero` that has no file there, and where its objects are.

An entry is never removed. When a move breaks `tests/release`, add one.
"""

MOVED: dict[str, str | dict[str, str]] = {
    # Public packages. Each is the very module that it names, and so is every module inside it.
    "accelerator": "hal.accelerator",
    "checkpointing": "engine.activations",
    "conformance": "tools.conformance",
    "lr_schedules": "optim.schedules",
    "ops": "hal.ops",
    "plan": "tools.plan",
    "plugins": "hal.plugins",
    "utils": "compat.utils",
    # Private modules, since a pickle names the module that defined its class or function.
    # Old module: {new module: names}, where `Old=New` renames.
    "accelerator.base": {"hal.accelerator": "Accelerator"},
    "accelerator.current": {"hal.accelerator": "get_accelerator get_host_accelerator"},
    "accelerator.storage": {"hal.accelerator": "StoragePool"},
    "comm.collectives": {
        "hal.collectives.interface": "Call Collectives Handle Kind Reduction _Done"
    },
    "comm.host_staged": {"hal.collectives": "HostStagedCollectives"},
    "comm.shared_memory": {"hal.collectives": "SharedBuffer SharedMemory Term"},
    "comm.torch_collectives": {"hal.collectives": "TorchCollectives"},
    "comm.traffic": {"hal.collectives.traffic": "CommsLogger Tally configure"},
    "engine": {"engine.engine": "Engine"},
    "footprint": {"engine.footprint": "Footprint"},
    "initialization": {"engine.initialization": "initialize"},
    "ops.builder": {"hal.ops": "OpBuilder"},
    "ops.contracts": {"hal.ops": "Chunk NormOp SegmentTable StepControl StepOp"},
    "ops.open_file": {"hal.ops": "OpenFile"},
    "ops.optimizers": {
        "hal.ops": "AdagradGroup AdagradOp AdamGroup AdamOp LionGroup LionOp SgdGroup SgdOp"
    },
    "optim.sharded_optimizer": {"optim.optimizer": "ShardedOptimizer"},
    "plugins.spec": {"hal.plugins": "Backend NoDevice"},
    "plugins.torch_version": {"hal.plugins": "torch_build"},
    "zero.access": {"zero": "GatheredParameters"},
    "zero.external": {"zero": "register_external_parameter unregister_external_parameter"},
    "zero.init": {"zero": "Init"},
    "zero.marks": {"zero.params.marks": "Share ZeroParamStatus"},
    "zero.placeholder": {"zero.params.placeholder": "guard_state_dict"},
    "zero.redirects": {"zero.params.placeholder": "_load_state_dict"},
    "zero.watching": {"zero.gather.call_wrapper": "Watch=CallWrapper"},
    "zero.whole_values": {
        "compat.utils": "safe_get_full_fp32_param safe_get_full_grad safe_set_full_fp32_param "
        "safe_set_full_grad"
    },
}
