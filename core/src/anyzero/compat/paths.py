"""Every path under `deepspeed` that anyzero answers to, and what is found there."""

_TENSOR_ACCESS = (
    "safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state "
    "safe_set_full_fp32_param safe_set_full_grad safe_set_full_optimizer_state "
    "safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state "
    "safe_set_local_fp32_param safe_set_local_grad safe_set_local_optimizer_state "
    "safe_update_full_grad_vectorized"
)
_LEAVES = (
    "get_z3_leaf_modules set_z3_leaf_module set_z3_leaf_modules set_z3_leaf_modules_by_name "
    "set_z3_leaf_modules_by_suffix unset_z3_leaf_modules z3_leaf_module"
)
_BUILDERS = (
    "AsyncIOBuilder CPUAdagradBuilder CPUAdamBuilder CPULionBuilder FusedAdamBuilder "
    "FusedLionBuilder"
)


def _estimators(stage: int) -> str:
    return " ".join(
        f"estimate_zero{stage}_model_states_mem_needs_all_{x}" for x in ("live", "cold")
    )


# Path: {module of anyzero's: names}. `Theirs=Ours` renames, and `*` is all that the module exports.
EXPORTS: dict[str, dict[str, str]] = {
    "": {
        "accelerator": "get_accelerator",
        "comm": "init_distributed",
        "compat.scripts": "add_config_arguments log_dist",
        "engine.engine": "DeepSpeedEngine=Engine",
        "errors": "DeepSpeedConfigError=ConfigError",
        "config.inference_schema": "DeepSpeedInferenceConfig=InferenceConfig",
        "engine.inference": "default_inference_config init_inference",
        "engine.inference.engine": "InferenceEngine",
        "engine.initialization": "initialize",
        "engine.monitor.log": "logger",
        "optim.optimizer": "DeepSpeedOptimizer=ShardedOptimizer",
    },
    "accelerator": {"accelerator": "DeepSpeedAccelerator=Accelerator get_accelerator"},
    "accelerator.abstract_accelerator": {"accelerator": "DeepSpeedAccelerator=Accelerator"},
    "accelerator.real_accelerator": {"accelerator": "get_accelerator"},
    "checkpoint.utils": {"compat.scripts": "clone_tensors_for_torch_save"},
    "checkpointing": {"checkpointing": "*"},
    "comm": {"comm": "*"},
    "comm.comm": {"comm": "*"},
    "constants": {"comm.process_group": "TORCH_DISTRIBUTED_DEFAULT_PORT=DEFAULT_PORT"},
    "env_report": {"cli.report": "main"},
    "inference": {"config.inference_schema": "DeepSpeedTPConfig=TensorParallel"},
    "inference.config": {
        "config.inference_schema": "DeepSpeedInferenceConfig=InferenceConfig "
        "DeepSpeedMoEConfig=Experts DeepSpeedTPConfig=TensorParallel "
        "InferenceCheckpointConfig=CheckpointPlaces QuantizationConfig=Quantisation"
    },
    "inference.engine": {"engine.inference.engine": "InferenceEngine"},
    "launcher.runner": {"cli.launch": "main", "tools.launch": "DEEPSPEED_ENVIRONMENT_NAME"},
    "ops.adagrad": {"compat.optimizers": "DeepSpeedCPUAdagrad"},
    "ops.adagrad.cpu_adagrad": {"compat.optimizers": "DeepSpeedCPUAdagrad"},
    "ops.adam": {"compat.optimizers": "DeepSpeedCPUAdam FusedAdam"},
    "ops.adam.cpu_adam": {"compat.optimizers": "DeepSpeedCPUAdam"},
    "ops.adam.fused_adam": {"compat.optimizers": "FusedAdam"},
    "ops.lamb": {"compat.optimizers": "FusedLamb"},
    "ops.lamb.fused_lamb": {"compat.optimizers": "FusedLamb"},
    "ops.lion": {"compat.optimizers": "DeepSpeedCPULion FusedLion"},
    "ops.lion.cpu_lion": {"compat.optimizers": "DeepSpeedCPULion"},
    "ops.lion.fused_lion": {"compat.optimizers": "FusedLion"},
    "ops.op_builder": {"compat.builders": _BUILDERS},
    "runtime.activation_checkpointing.checkpointing": {"checkpointing": "*"},
    "runtime.base_optimizer": {"optim.optimizer": "DeepSpeedOptimizer=ShardedOptimizer"},
    "runtime.config": {"errors": "DeepSpeedConfigError=ConfigError"},
    "runtime.dataloader": {"compat.scripts": "RepeatingLoader"},
    "runtime.engine": {"engine.engine": "DeepSpeedEngine=Engine"},
    "runtime.lr_schedules": {"lr_schedules": "*"},
    "runtime.utils": {"compat.scripts": "move_to_device see_memory_usage set_random_seed"},
    "runtime.zero": {"zero": "*"},
    "runtime.zero.partition_parameters": {
        "accelerator": "get_accelerator",
        "compat.scripts": "_orig_torch_arange zero_wrapper_for_fp_tensor_constructor",
        "zero": "*",
    },
    "runtime.zero.stage3": {"plan": _estimators(3)},
    "runtime.zero.stage_1_and_2": {"plan": _estimators(2)},
    "utils": {
        "compat.leaves": _LEAVES,
        "compat.scripts": "RepeatingLoader log_dist",
        "engine.monitor.log": "logger",
        "utils": _TENSOR_ACCESS,
    },
    "utils.logging": {"compat.scripts": "log_dist", "engine.monitor.log": "logger"},
    "utils.tensor_fragment": {"utils": _TENSOR_ACCESS},
    "utils.zero_to_fp32": {"utils.zero_to_fp32": "*"},
}

_PIPELINE = "Pipeline parallelism is not built. Shard the model with ZeRO stage 3 instead."
_MOE = "Expert parallelism (moe) is not built. Experts that are ordinary modules do train."
_INFERENCE = "Kernel injection is not built. init_inference compiles the model instead."
_TENSOR = "Tensor parallelism is not built. Shard the model with ZeRO stage 3 instead."
_SEQUENCE = "Sequence parallelism is not built."
_GROUPS = "Model-parallel groups are not built. Every rank is in comm.get_world_group()."
_KERNELS = "The fused transformer layer is not built. Use torch's layers."
_ONE_BIT = "The 1-bit optimizers are not built. Use Adam or LAMB."
_PROFILER = 'The profiler has no Python interface. Switch on "flops_profiler" in the config.'
_CONFIG = "Config objects are not built. Pass a dict or a path, and read engine.config."
_LAYERS = "LayerSpec PipelineModule TiedLayerSpec"

# Path: {why: names}. These import, so that a script which has them as options still runs.
NOT_BUILT: dict[str, dict[str, str]] = {
    "": {
        _CONFIG: "DeepSpeedConfig",
        _KERNELS: "DeepSpeedTransformerConfig DeepSpeedTransformerLayer",
        _PIPELINE: "PipelineEngine PipelineModule",
        _TENSOR: "tp_model_init",
        "The hybrid engine is not built. Generate through engine.module.": "DeepSpeedHybridEngine",
        "It is not built. Use `with torch.device(...)`, or zero.Init.": "OnDevice",
    },
    "accelerator": {"It is not built. Choose a backend with DS_ACCELERATOR.": "set_accelerator"},
    "compression.compress": {"Compression is not built.": "init_compression redundancy_clean"},
    "module_inject": {_INFERENCE: "replace_transformer_layer"},
    "moe.layer": {_MOE: "MoE"},
    "moe.utils": {_MOE: "is_moe_param split_params_into_different_moe_groups_for_optimizer"},
    "ops.sparse_attention": {"Sparse attention is not built.": "SparseSelfAttention"},
    "ops.transformer": {_KERNELS: "DeepSpeedTransformerConfig DeepSpeedTransformerLayer"},
    "pipe": {_PIPELINE: _LAYERS},
    "profiling.flops_profiler": {_PROFILER: "FlopsProfiler get_model_profile"},
    "runtime.config": {_CONFIG: "DeepSpeedConfig"},
    "runtime.fp16.onebit": {_ONE_BIT: "OnebitAdam OnebitLamb ZeroOneAdam"},
    "runtime.pipe": {_PIPELINE: _LAYERS},
    "runtime.pipe.engine": {_PIPELINE: "PipelineEngine"},
    "runtime.pipe.module": {_PIPELINE: _LAYERS},
    "runtime.sequence_parallel.ulysses_sp": {
        _SEQUENCE: "UlyssesSPAttentionHF UlyssesSPDataLoaderAdapter"
    },
    "runtime.zero": {"Tiling is not built. Split the layer into smaller ones.": "TiledLinear"},
    "sequence.layer": {_SEQUENCE: "DistributedAttention"},
    "utils.groups": {
        _GROUPS: "_get_data_parallel_group _get_model_parallel_group",
        _SEQUENCE: "_get_sequence_parallel_group _get_sequence_parallel_rank "
        "_get_sequence_parallel_world_size",
    },
}

SAME_AS = {"zero": "runtime.zero"}
