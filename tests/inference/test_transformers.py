"""transformers' models, against `from_pretrained` and its `generate`."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.compat.standing_in import stand_in_here
from anyzero.errors import AnyzeroWarning, CheckpointError
from tests.inference.support import assert_answers_as, new_model, prompt, warns
from tests.inference.test_zero_inference import training_config, zero
from tests.support.ranks import run_alone, run_ranks
from tests.support.scenarios import run_scenarios

init = partial(anyzero.init_inference, dtype="fp32")
SIZES = {"vocab_size": 37, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
SIZES |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
MLP = {"intermediate_size": 41, "num_key_value_heads": 2}
KINDS = {
    "llama": MLP | {"tie_word_embeddings": True},
    "gpt2": {},
    "mixtral": MLP | {"num_local_experts": 4},
    "olmo": MLP,
}


def from_config(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def from_pretrained(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


def saved(kind, folder):
    path = folder / f"{kind}-{dist.get_rank()}"
    from_config(kind).save_pretrained(path, max_shard_size="20KB", is_main_process=True)
    dist.barrier()
    return folder / f"{kind}-0"


def generate(model, length=3, count=6):
    tokens = prompt().repeat(1, 4)[:, :length]
    return model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )


def assert_generates_as(model, plain):
    assert torch.equal(generate(model), generate(plain))
    with torch.no_grad():
        torch.testing.assert_close(model(prompt()).logits, plain(prompt()).logits)


def transpose_on_the_hub():
    """As some models' files do, give OLMo's a square weight in another layout."""
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    turned = WeightConverter("o_proj.weight", "o_proj.weight", [Transpose(0, 1)])
    register_checkpoint_conversion_mapping("olmo", [turned], overwrite=True)


def loads_what_save_pretrained_wrote(kind, folder):
    from accelerate import init_empty_weights

    transpose_on_the_hub()
    path = saved(kind, folder)
    for on_meta, dtype, settings in (
        (torch.device("meta"), torch.float32, {"zero": zero("nvme", folder)}),
        (init_empty_weights(), torch.bfloat16, {}),
    ):
        with on_meta:
            model = from_config(kind)
        with warnings.catch_warnings():
            warnings.simplefilter("error", AnyzeroWarning)
            engine = init(model, dtype=dtype, checkpoint=path, **settings)
        assert engine.config is model.config
        assert_generates_as(engine, from_pretrained(path, dtype=dtype))


def loads_its_own_names_and_a_model_without_its_head(folder):
    plain, path = from_config("mixtral"), folder / f"own{dist.get_rank()}.bin"
    torch.save(plain.state_dict(), path)
    with torch.device("meta"):
        model, body, gpt2 = (
            from_config("mixtral"),
            from_config("mixtral").model,
            from_config("gpt2"),
        )
    with pytest.raises(CheckpointError, match=r"Missing from it: transformer\.wpe\.weight"):
        init(gpt2, checkpoint=path)
    assert_generates_as(init(model, checkpoint=path), plain)
    with warns("no use for: lm_head.weight"):
        init(body, checkpoint=path)
    torch.testing.assert_close(body.state_dict(), plain.model.state_dict())
    torch.save(from_config("gpt2").transformer.state_dict(), path)
    assert_generates_as(init(gpt2, checkpoint=path), from_config("gpt2"))


def generates_as_deepspeeds_tutorial_does(folder):
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    path, config = saved("llama", folder), training_config("nvme", folder)
    plain = from_pretrained(path)
    alive = HfDeepSpeedConfig(config)
    first, second = from_pretrained(path), from_pretrained(path)
    assert not any(parameter.numel() for parameter in first.parameters())
    engine = deepspeed.initialize(model=first, config_params=config)[0]
    assert engine.footprint().disk
    assert_generates_as(engine.module.eval(), plain)
    other = deepspeed.init_inference(second, dtype=torch.float32, zero=zero("nvme", folder))
    assert isinstance(other, deepspeed.InferenceEngine)
    assert_generates_as(other, plain)
    del alive


def as_deepspeed(function, *args):
    stand_in_here()  # before transformers looks for DeepSpeed
    return function(*args)


def test_pretrained_models(subtests, tmp_path):
    pytest.importorskip("accelerate")
    scenarios = {kind: partial(loads_what_save_pretrained_wrote, kind, tmp_path) for kind in KINDS}
    scenarios["names"] = partial(loads_its_own_names_and_a_model_without_its_head, tmp_path)
    scenarios["tutorial"] = partial(generates_as_deepspeeds_tutorial_does, tmp_path)
    run_scenarios(subtests, partial(run_ranks, 2, as_deepspeed), scenarios)


def use_backend(compiler):
    torch._dynamo.register_backend(compiler, name="under_test")
    anyzero.get_accelerator().set_compile_backend("under_test")


def compile_as_xtts_does():
    graphs, runs = [], []

    def counting(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: runs.append(graph) or graph(*arguments)

    use_backend(counting)
    plain = from_config("gpt2").half().float()
    model = anyzero.init_inference(
        model=from_config("gpt2").half(),
        mp_size=1,
        dtype=torch.float32,
        replace_method="auto",
        replace_with_kernel_inject=True,
    ).module
    assert_generates_as(model, plain)
    compiled, before = len(graphs), len(runs)
    for length in (4, 9):
        assert torch.equal(generate(model, length, 12), generate(plain, length, 12))
    assert len(graphs) == compiled <= 4
    assert len(runs) - before == 2 * 12  # one whole graph for each token
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.forward.__self__ is twin


def test_growing_lengths_are_compiled_once():
    pytest.importorskip("transformers")
    run_alone(compile_as_xtts_does)


def run_with_no_compiler(folder):
    import torch._inductor.config  # which has already read CXX

    torch._inductor.config.cpp.cxx = (str(folder / "absent"),)
    with pytest.warns(AnyzeroWarning, match=r"torch.compile does not work here.*C\+\+ compiler"):
        engine = init(new_model(), enable_cuda_graph=True)
    assert not engine.is_compiled
    assert_answers_as(engine, new_model())


def test_a_machine_with_no_compiler_still_runs_the_model(tmp_path):
    run_alone(run_with_no_compiler, tmp_path, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})


def run_what_the_compiler_refuses():
    def picky(graph, inputs):
        assert len(inputs) == 1, "only a trivial graph compiles"
        return graph

    use_backend(picky)
    engine = init(new_model(), kernel_inject=True)
    assert engine.is_compiled
    assert_answers_as(engine, new_model())
    torch.compiler.reset()
    asked = init(new_model())
    asked.compile()
    with pytest.raises(Exception, match="only a trivial graph"):
        asked(prompt())


def test_only_an_explicit_compile_raises_the_compilers_errors():
    run_alone(run_what_the_compiler_refuses)


def compile_sharded_blocks(folder):
    graphs = []
    with pytest.warns(AnyzeroWarning, match="no effect at stage 3"):
        engine = init(new_model(), kernel_inject=True, zero=zero("nvme", folder))
    engine.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_answers_as(engine, new_model())
    assert len(graphs) == 1


def test_sharded_blocks_share_one_graph(tmp_path):
    run_ranks(1, compile_sharded_blocks, tmp_path)
