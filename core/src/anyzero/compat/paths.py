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
_VERSION = "git_branch git_hash version"
_BY_PATH = "recursive_getattr recursive_setattr"
_TILED = "TiledLinear TiledLinearReturnBias"
_OFFLOAD_CONFIGS = "DeepSpeedZeroOffloadOptimizerConfig DeepSpeedZeroOffloadParamConfig"
_LAYERS = "LayerSpec PipelineModule TiedLayerSpec"
_TRACKER = (
    "_CUDA_RNG_STATE_TRACKER=TRACKER _MODEL_PARALLEL_RNG_TRACKER_NAME=MODEL_PARALLEL "
    "_set_cuda_rng_state=set_device_state"
)
_UNWRAP = "unwrap_model_for_generation"
_BUILDERS = (
    "AsyncIOBuilder CPUAdagradBuilder CPUAdamBuilder CPULionBuilder FusedAdamBuilder "
    "FusedLionBuilder FPQuantizerBuilder"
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
        "compat.generation": "DeepSpeedHybridEngine",
        "compat.configs": "DeepSpeedConfig",
        "compat.logs": "log_dist",
        "compat.on_device": "OnDevice",
        "compat.pipe.module": "PipelineModule",
        "compat.scripts": "add_config_arguments",
        "compat.version": _VERSION,
        "engine.engine": "DeepSpeedEngine=Engine",
        "errors": "DeepSpeedConfigError=ConfigError",
        "config.inference_schema": "DeepSpeedInferenceConfig=InferenceConfig",
        "engine.inference": "default_inference_config init_inference",
        "engine.inference.engine": "InferenceEngine",
        "engine.initialization": "initialize",
        "engine.initialization.tensor_requests": "tp_model_init",
        "engine.monitor.log": "logger",
        "engine.pipeline.engine": "PipelineEngine",
        "optim.optimizer": "DeepSpeedOptimizer=ShardedOptimizer",
    },
    "accelerator": {
        "accelerator": "DeepSpeedAccelerator=Accelerator get_accelerator",
        "compat.scripts": "set_accelerator",
    },
    "accelerator.abstract_accelerator": {"accelerator": "DeepSpeedAccelerator=Accelerator"},
    "accelerator.real_accelerator": {
        "accelerator": "get_accelerator",
        "compat.scripts": "set_accelerator",
    },
    "checkpoint.utils": {"compat.scripts": "clone_tensors_for_torch_save"},
    "checkpointing": {"checkpointing": "*", "engine.activations.tracker": _TRACKER},
    "comm": {"comm": "*"},
    "comm.comm": {"comm": "*"},
    "compression.helper": {"compat.scripts": _BY_PATH},
    "constants": {
        "comm.process_group": "TORCH_DISTRIBUTED_DEFAULT_PORT=DEFAULT_PORT",
        "compat.constants": "CROSS_RANK CROSS_SIZE",
    },
    "elasticity": {"compat.elasticity": "*"},
    "elasticity.config": {"compat.elasticity": "*"},
    "elasticity.elasticity": {"compat.elasticity": "*"},
    "env_report": {"cli.report": "main"},
    "git_version_info": {"compat.version": f"{_VERSION} torch_info"},
    "inference": {"config.inference_schema": "DeepSpeedTPConfig=TensorParallel"},
    "inference.config": {
        "config.inference_schema": "DeepSpeedInferenceConfig=InferenceConfig "
        "DeepSpeedMoEConfig=Experts DeepSpeedTPConfig=TensorParallel "
        "InferenceCheckpointConfig=CheckpointPlaces QuantizationConfig=Quantisation"
    },
    "inference.engine": {"engine.inference.engine": "InferenceEngine"},
    "inference.quantization.quantization": {
        "compat.weight_quantization": "_init_group_wise_weight_quantization="
        "init_group_wise_weight_quantization"
    },
    "launcher.runner": {"cli.launch": "main", "tools.launch": "DEEPSPEED_ENVIRONMENT_NAME"},
    "linear": {
        "compat.linear.config": "LoRAConfig QuantizationConfig",
        "compat.linear.context": "Init init_lora",
        "compat.linear.layers": "OptimizedLinear",
    },
    "linear.config": {"compat.linear.config": "LoRAConfig QuantizationConfig"},
    "linear.context_manager": {"compat.linear.context": "Init init_lora"},
    "linear.optimized_linear": {"compat.linear.layers": "LoRAOptimizedLinear OptimizedLinear"},
    "linear.quantization": {"compat.linear.layers": "QuantizedLinear QuantizedParameter"},
    "module_inject.layers": {"compat.parameters": "GatherReplacedLayerParams"},
    "moe.layer": {"compat.moe.layer": "MoE"},
    "moe.utils": {"compat.moe.utils": "*"},
    "monitor.config": {
        "compat.configs": "CSVConfig CometConfig DeepSpeedMonitorConfig TensorBoardConfig "
        "WandbConfig"
    },
    "monitor.monitor": {"compat.monitors": "MonitorMaster"},
    "ops.adagrad": {"compat.optimizers": "DeepSpeedCPUAdagrad"},
    "ops.adagrad.cpu_adagrad": {"compat.optimizers": "DeepSpeedCPUAdagrad"},
    "ops.adam": {"compat.optimizers": "DeepSpeedCPUAdam FusedAdam"},
    "ops.adam.cpu_adam": {"compat.optimizers": "DeepSpeedCPUAdam"},
    "ops.adam.fused_adam": {"compat.optimizers": "FusedAdam"},
    "ops.aio": {"compat.builders": "AsyncIOBuilder"},
    "ops.fp_quantizer": {"compat.fp_quantizer": "*"},
    "ops.fp_quantizer.quantize": {"compat.fp_quantizer": "FP_Quantize Quantizer"},
    "ops.lamb": {"compat.optimizers": "FusedLamb"},
    "ops.lamb.fused_lamb": {"compat.optimizers": "FusedLamb"},
    "ops.lion": {"compat.optimizers": "DeepSpeedCPULion FusedLion"},
    "ops.lion.cpu_lion": {"compat.optimizers": "DeepSpeedCPULion"},
    "ops.lion.fused_lion": {"compat.optimizers": "FusedLion"},
    "ops.op_builder": {"compat.builders": _BUILDERS},
    "pipe": {"compat.pipe.module": f"DualPipeVModule {_LAYERS}"},
    "profiling.flops_profiler": {"compat.profiling": "*"},
    "profiling.flops_profiler.profiler": {"compat.profiling": "*"},
    "runtime.activation_checkpointing.checkpointing": {
        "checkpointing": "*",
        "engine.activations.tracker": _TRACKER,
    },
    "runtime.base_optimizer": {
        "optim.optimizer": "DeepSpeedOptimizer=ShardedOptimizer ZeROOptimizer=ShardedOptimizer"
    },
    "runtime.config": {
        "compat.configs": "DeepSpeedConfig get_gradient_clipping",
        "compat.constants": "ADAGRAD_OPTIMIZER ADAMW_OPTIMIZER ADAM_OPTIMIZER LAMB_OPTIMIZER "
        "LION_OPTIMIZER MUON_OPTIMIZER",
        "errors": "DeepSpeedConfigError=ConfigError",
    },
    "runtime.constants": {"compat.constants": "GRADIENT_CLIPPING_DEFAULT"},
    "runtime.data_pipeline.curriculum_scheduler": {"engine.data.schedules": "CurriculumScheduler"},
    "runtime.data_pipeline.data_routing.helper": {"compat.data.token_dropping": "*"},
    "runtime.data_pipeline.data_routing.scheduler": {"engine.data.schedules": "RandomLTDScheduler"},
    "runtime.data_pipeline.data_sampling.data_analyzer": {"compat.data.analyzer": "*"},
    "runtime.data_pipeline.data_sampling.indexed_dataset": {
        "engine.data.index_files": "MMapIndexedDataset=IndexedRows"
    },
    "runtime.data_pipeline.data_sampling.variable_batch_size_and_lr": {
        "compat.data.variable_batches": "*"
    },
    "runtime.dataloader": {"compat.scripts": "RepeatingLoader"},
    "runtime.engine": {"engine.engine": "DeepSpeedEngine=Engine"},
    "runtime.fp16.onebit": {"compat.one_bit": "OnebitAdam OnebitLamb ZeroOneAdam"},
    "runtime.fp16.onebit.adam": {"compat.one_bit": "OnebitAdam"},
    "runtime.fp16.onebit.lamb": {"compat.one_bit": "OnebitLamb"},
    "runtime.fp16.onebit.zoadam": {"compat.one_bit": "ZeroOneAdam"},
    "runtime.hybrid_engine": {"compat.generation": "DeepSpeedHybridEngine"},
    "runtime.lr_schedules": {"lr_schedules": "*", "compat.tuning": "*"},
    "runtime.pipe": {"compat.pipe.module": _LAYERS, "compat.pipe.topology": "ProcessTopology"},
    "runtime.pipe.dualpipev": {
        "compat.pipe.module": "DualPipeVModule",
        "engine.pipeline.engine": "DualPipeVEngine=PipelineEngine",
    },
    "runtime.pipe.engine": {"engine.pipeline.engine": "PipelineEngine"},
    "runtime.pipe.module": {"compat.pipe.module": _LAYERS, "errors": "PipelineError=AnyzeroError"},
    "runtime.pipe.schedule": {"compat.pipe.schedule": "*"},
    "runtime.pipe.topology": {
        "compat.pipe.topology": "PipeDataParallelTopology PipeModelDataParallelTopology "
        "PipelineParallelGrid ProcessTopology _prime_factors"
    },
    "runtime.sequence_parallel.parallel_state_sp": {
        "compat.ulysses": "initialize_sequence_parallel get_sequence_parallel_group "
        "get_sequence_parallel_rank get_sequence_parallel_world_size "
        "get_sequence_data_parallel_group get_sequence_data_parallel_rank "
        "get_sequence_data_parallel_world_size"
    },
    "runtime.sequence_parallel.ulysses_sp": {
        "compat.ulysses": "UlyssesSPAttentionHF",
        "engine.activations.tiles": "TiledFusedLogitsLoss TiledMLP sequence_tiled_compute",
        "parallel.sequence.loader": "UlyssesSPDataLoaderAdapter",
    },
    "runtime.swap_tensor": {"compat.constants": "MIN_SWAPPABLE_BYTES"},
    "runtime.utils": {
        "compat.clipping": "clip_grad_norm_ get_global_norm",
        "compat.logs": "call_to_str see_memory_usage",
        "compat.parameters": "get_inactive_params",
        "compat.pipe.partition": "partition_balanced",
        "compat.scripts": "empty_cache move_to_device partition_uniform set_random_seed",
    },
    "runtime.zero": {
        "zero": "*",
        "compat.tiling": _TILED,
        "compat.generation": _UNWRAP,
        "zero.init.context": "MiCS_Init=Init",
    },
    "runtime.zero.config": {"compat.configs": f"DeepSpeedZeroConfig {_OFFLOAD_CONFIGS}"},
    "runtime.zero.offload_config": {
        "compat.configs": _OFFLOAD_CONFIGS,
        "compat.offloading": "OffloadDeviceEnum",
        "zero.offload.state_offloader": "OffloadStateTypeEnum=State",
    },
    "runtime.zero.offload_states": {"compat.offloading": "get_state_devices"},
    "runtime.zero.partition_parameters": {
        "accelerator": "get_accelerator",
        "compat.constants": "partitioned_param_data_shape",
        "compat.scripts": "_orig_torch_arange zero_wrapper_for_fp_tensor_constructor",
        "zero": "*",
    },
    "runtime.zero.stage3": {"plan": _estimators(3), "compat.generation": _UNWRAP},
    "runtime.zero.stage_1_and_2": {"plan": _estimators(2)},
    "runtime.zero.tiling": {"compat.tiling": _TILED},
    "runtime.zero.utils": {
        "compat.parameters": "is_zero_param",
        "errors": "ZeRORuntimeException=AnyzeroError",
    },
    "sequence.layer": {"parallel.sequence.distributed_attention": "DistributedAttention"},
    "utils": {
        "compat.leaves": _LEAVES,
        "compat.logs": "instrument_w_nvtx log_dist",
        "compat.on_device": "OnDevice",
        "compat.scripts": f"RepeatingLoader {_BY_PATH}",
        "engine.monitor.log": "logger",
        "utils": _TENSOR_ACCESS,
    },
    "utils.groups": {"compat.groups": "*"},
    "utils.init_on_device": {"compat.on_device": "OnDevice"},
    "utils.logging": {"compat.logs": "log_dist", "engine.monitor.log": "logger"},
    "utils.module_utils": {"compat.scripts": _BY_PATH},
    "utils.nvtx": {"compat.logs": "instrument_w_nvtx"},
    "utils.tensor_fragment": {"utils": _TENSOR_ACCESS},
    "utils.torch": {"compat.scripts": "required_torch_version"},
    "utils.zero_to_fp32": {"utils.zero_to_fp32": "*"},
}

_DOMINO = "Domino is not built. Set tensor_parallel.autotp_size in the config."
_GROUPS = "DeepSpeed has dropped it too. initialize makes the groups from the config."
_KERNELS = "The fused transformer layer is not built. Use torch's layers."
_INJECTION = "Kernel injection is not built. init_inference compiles the model instead."
_SERVING = "The serving engine is not built. Use vLLM, with anyzero.serving.named_weights."
_DEEPCOMPILE = "DeepCompile is not built. engine.compile() runs torch.compile on each block."
_WRAPPERS = "DeepSpeed's own optimizer wrappers are not built. Use what initialize returns."
_CHECKPOINTING = {
    "DeepSpeed's autograd function is not built. Call checkpoint.": "CheckpointFunction",
}

# Path: {why: names}. These import, so that a script which has them as options still runs.
NOT_BUILT: dict[str, dict[str, str]] = {
    "": {
        _INJECTION: "replace_transformer_layer",
        _KERNELS: "DeepSpeedTransformerConfig DeepSpeedTransformerLayer",
    },
    "autotuning.autotuner": {"The tuner is a command: `anyzero tune`.": "Autotuner"},
    "checkpointing": _CHECKPOINTING,
    "comm": {"DeepSpeed's backend classes are not built. Call init_distributed.": "TorchBackend"},
    "compile.passes.offload_adam_states": {
        _DEEPCOMPILE: "move_opt_states move_opt_states_sync offload_adam_states_for_init"
    },
    "compile.passes.prefetch": {_DEEPCOMPILE: "schedule_prefetch"},
    "compile.passes.selective_gather": {_DEEPCOMPILE: "selective_gather"},
    "compile.passes.sp_compile": {
        "AutoSP is not built. Set sequence_parallel_size, and give each rank whole batches.": (
            "prepare_autosp_inputs"
        )
    },
    "compile.passes.zero3_compile": {_DEEPCOMPILE: "add_z3_gather_release"},
    "compression.compress": {"Compression is not built.": "init_compression redundancy_clean"},
    "elasticity": {"Its agent is not built. `anyzero launch` runs elastic jobs.": "DSElasticAgent"},
    "inference": {_SERVING: "RaggedInferenceEngineConfig"},
    "inference.v2.ragged": {_SERVING: "DSStateManagerConfig"},
    "io": {
        "DeepSpeed's file writers are not built. Set checkpoint.background in the config.": (
            "FastFileWriter FastFileWriterConfig MockFileWriter PyFileWriter"
        )
    },
    "launcher.multinode_runner": {
        "Runners are not built. The launcher reaches other hosts by ssh.": "MultiNodeRunner"
    },
    "module_inject": {_INJECTION: "replace_transformer_layer"},
    "ops.deepspeed4science": {
        "Evoformer attention is not built. Use torch's attention.": "DS4Sci_EvoformerAttention"
    },
    "ops.op_builder": {
        "A LAMB kernel is not built. FusedLamb needs none.": "FusedLambBuilder",
        "GPUDirect Storage is not built. Use AsyncIOBuilder.": "GDSBuilder",
    },
    "ops.op_builder.builder": {
        "Compiling ops at first use is not built. Use torch.utils.cpp_extension.": "OpBuilder"
    },
    "ops.sparse_attention": {"Sparse attention is not built.": "SparseSelfAttention"},
    "ops.transformer": {_KERNELS: "DeepSpeedTransformerConfig DeepSpeedTransformerLayer"},
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.activation_checkpointing.offload_activations": {
        "It is not built. Set activation_checkpointing.cpu_checkpointing in the config.": (
            "get_checkpoint_hidden_states_offloading_ctx_manager"
        )
    },
    "runtime.bf16_optimizer": {_WRAPPERS: "BF16_Optimizer"},
    "runtime.data_pipeline.data_routing.basic_layer": {
        "The wrapper is not built. Call convert_to_random_ltd.": "RandomLayerTokenDrop"
    },
    "runtime.data_pipeline.data_sampling.data_sampler": {
        "The sampler alone is not built. Pass training_data= to initialize.": "DeepSpeedDataSampler"
    },
    "runtime.data_pipeline.data_sampling.variable_batch_size_and_lr": {
        "Only the engine can weight a loss by its tokens. Use the call that takes an engine.": (
            "VariableBatchSizeLR batch_by_seqlens dataloader_for_variable_batch_size "
            "get_dataloader_and_lr_scheduler_for_variable_batch_size "
            "lr_scheduler_for_variable_batch_size"
        )
    },
    "runtime.domino.transformer": {_DOMINO: "DominoTransformer"},
    "runtime.fp16.fused_optimizer": {_WRAPPERS: "FP16_Optimizer"},
    "runtime.fp16.unfused_optimizer": {_WRAPPERS: "FP16_UnfusedOptimizer"},
    "runtime.torch_autocast": {
        "A dtype for each module's gradients is not built. Set communication_data_type.": (
            "get_default_autocast_lower_precision_modules init_autocast_params"
        )
    },
    "runtime.zero.stage3": {_WRAPPERS: "DeepSpeedZeroOptimizer_Stage3"},
    "runtime.zero.stage_1_and_2": {_WRAPPERS: "DeepSpeedZeroOptimizer"},
    "utils.groups": {_GROUPS: "initialize"},
}

SAME_AS = {"zero": "runtime.zero"}
