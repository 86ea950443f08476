"""The `tensor_parallel` section."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from anyzero.config.section import Count, HintMark, Index, RegularExpression, Section, switched_on


def _lower(word: object) -> object:
    return word.lower() if isinstance(word, str) else word


def _ignored(feature: str, instead: str) -> HintMark:
    return HintMark(feature, switched_on, instead)


_SECOND_SIZE = HintMark("a second size", lambda size: size not in (None, 1), "Set autotp_size.")
_GROUPS_HERE = _ignored("taking groups from the config", "Give initialize an mpu=.")
Preset = Literal["llama", "bloom", "chatglm", "mixtral", "deepseek_v2", "qwen2", "phi3"]


class LayerSpec(Section):
    """One entry of `layer_specs`."""

    model_config = ConfigDict(extra="forbid")

    patterns: list[RegularExpression]
    """Regular expressions, which must match from the start of a parameter's name."""
    partition_type: Annotated[Literal["column", "row", "skip"], BeforeValidator(_lower)] = "column"
    shape: list[int | list[Count]] | None = None
    """For a fused weight: `[3, -1]` has three equal parts, and `[[8, 2, 2], -1]` unequal ones."""
    partition_dim: Index | None = None
    """Which entry of `shape` is split."""
    gather_output: bool = False
    """Whether every rank gets all of a column layer's output."""
    grad_allreduce: bool = False
    """For a skipped parameter that acts on split activations: its gradients are added up."""
    model_types: list[str] | None = None
    """The entry counts only for a model with one of these as its `config.model_type`."""


class PartitionConfig(Section):
    """The `tensor_parallel.partition_config` section."""

    layer_specs: list[LayerSpec] = Field(default=[])
    """How to split each layer. The first entry that matches counts."""
    use_default_specs: bool = True
    """Whether the preset, and then the model's `tp_plan`, decide for the layers that are left."""
    strict_mode: bool = False
    """Refuse a model with a linear layer that the plan does not mention."""
    lm_head_patterns: list[str] = Field(default=["lm_head", "embed_out"])
    """The names of the output layer, for a model that has no `get_output_embeddings`."""
    embedding_partition_dim: Annotated[
        Any,
        HintMark(
            "choosing the embedding's dimension here",
            lambda dim: dim is not None,
            "Give the embedding a layer spec: row splits its tokens, and column its features.",
        ),
    ] = None
    tp_size: Annotated[Any, _SECOND_SIZE] = None


class Granularity(Section):
    """The `tensor_parallel.tp` section."""

    tp_grain_size: Count = 1
    """Ranks get features and tokens in multiples of this, where it divides their number."""
    tp_size: Annotated[Any, _SECOND_SIZE] = None
    mpu: Annotated[Any, _GROUPS_HERE] = None
    tp_group: Annotated[Any, _GROUPS_HERE] = None


class TensorParallel(Section):
    """The `tensor_parallel` section."""

    autotp_size: Index = 0
    """How many ranks share each layer's tensors."""
    preset_model: Annotated[Preset | None, BeforeValidator(_lower)] = None
    """A built-in plan, for a model that has no `tp_plan`."""
    partition_config: PartitionConfig = PartitionConfig()
    vocab_parallel_lm_head: bool | None = None
    """Off keeps the output layer whole. On splits it, and gathers logits only if they are read."""
    vocab_parallel_embedding: bool | None = None
    """Whether an untied input embedding is split by vocabulary. By default, as the plan says."""
    tp: Granularity = Field(
        default=Granularity(), validation_alias=AliasChoices("tp", "tensor_parallel")
    )

    dtype: Annotated[Any, _ignored("a dtype for split layers alone", "Set bf16 or fp16.")] = None
    injection_policy_tuple: Annotated[
        Any, _ignored("splitting by an injection policy", "Name the layers in partition_config.")
    ] = None
    keep_module_on_host: Annotated[
        bool | None, _ignored("leaving the split model on the host", "Use offload_param.")
    ] = None
    replace_with_kernel_inject: Annotated[bool | None, HintMark("kernel injection")] = Field(
        default=None, validation_alias=AliasChoices("replace_with_kernel_inject", "kernel_inject")
    )
    tp_overlap_comm: Annotated[bool | None, HintMark("overlapping a layer's all-reduce")] = None
    vocab_parallel_ce_backend: Annotated[
        Any, HintMark("fused kernels for the loss", lambda name: name not in (None, "torch"))
    ] = None

    @property
    def size(self) -> int:
        return max(self.autotp_size, 1)
