"""The promise of docs/api.md: what each release gave its users still works, unedited.

`freeze.py` put it in an archive, where no search and replace can bring it up to date.
"""

import ast
import io
import pickle
import re
import runpy
import subprocess
import sys
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

import anyzero
from tests.conformance.harness import run_kit
from tests.plugins.fakes import call_within
from tests.support.markdown import code_blocks
from tests.support.parity import Recipe, adamw, assert_matches_reference, train_each
from tests.support.ranks import run_alone, run_ranks
from tests.surface import describe, differences, entries
from tests.vendors import example_stand_ins
from tests.vendors.stand_in import OnStandIn

ARCHIVES = Path(__file__).with_name("archives")
VERSIONS = sorted({"0.1.0", *(archive.stem for archive in ARCHIVES.glob("*.zip"))})

OVERRIDDEN_BY_BACKENDS = re.compile(r"anyzero\.(accelerator|comm|hal\.\w+|ops)\.[A-Z]\w+\.(?!__)")

# A snapshot gives no default for a key that is refused or has no effect. These are now built.
BUILT_KEYS = {
    "config bf16.bf16_master_weights_and_grads": "key, by default false",
    "config bf16.bf16_optimizer_states": "key, by default false",
    "config bfloat16.bf16_master_weights_and_grads": "key, by default false",
    "config bfloat16.bf16_optimizer_states": "key, by default false",
    "config fp16.fp16_master_weights_and_grads": "key, by default false",
    "config zero_optimization.zero_quantized_gradients": "key, by default false",
    "config zero_optimization.zero_quantized_nontrainable_weights": "key, by default false",
    "config zero_optimization.zero_quantized_weights": "key, by default false",
    "config checkpoint.tag_validation": 'key, by default "warn"',
    "config gradient_allreduce_op": 'key, by default "mean"',
    "config managed_gradient_accumulation": "key, by default true",
    "config sequence_parallel_size": "key, by default 1",
    "config sparse_gradients": "key, by default false",
}


@pytest.fixture(scope="module", params=VERSIONS)
def release(request, tmp_path_factory):
    """The folder that a release's archive is unpacked in."""
    folder = tmp_path_factory.mktemp("release")
    with ZipFile(ARCHIVES / f"{request.param}.zip") as archive:
        archive.extractall(folder)
    return folder


def samples_of(release):
    sys.path.insert(0, str(release))
    return import_module("samples")


# Its public surface


def parameters_of(description):
    """The positional parameters and the others, each as text with its default."""
    signature = ast.parse(f"def f{description.partition('def')[2]}: ...").body[0].args
    positional = [argument.arg for argument in signature.posonlyargs + signature.args]
    for index, default in enumerate(signature.defaults, -len(signature.defaults)):
        positional[index] += f"={ast.unparse(default)}"
    others = {
        f"{argument.arg}={ast.unparse(default)}" if default else argument.arg
        for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    }
    stars = {"*": signature.vararg, "**": signature.kwarg}
    return positional, others | {star for star, argument in stars.items() if argument}


def only_extends(name, old, new):
    """Whether the change builds what was not built, or adds optional arguments at the end."""
    if old == "not built" or (old, new) == ("key", BUILT_KEYS.get(name)):
        return True
    if old.startswith("command "):  # an argument in brackets is optional
        return re.sub(r"\[(\w+)]", r"\1", new) == old
    if not (old.startswith("def(") and new.startswith("def(")):
        return False
    (old_order, old_others), (new_order, new_others) = parameters_of(old), parameters_of(new)
    added = [*new_order[len(old_order) :], *(new_others - old_others)]
    return (
        not OVERRIDDEN_BY_BACKENDS.match(name)
        and new_order[: len(old_order)] == old_order
        and (new_order == old_order or "*" not in old_others)
        and new_others >= old_others
        and all("=" in parameter for parameter in added)
    )


def breaks_of(released, present):
    old, new = entries(released), entries(present)
    extended = {n: new[n] for n in old.keys() & new.keys() if only_extends(n, old[n], new[n])}
    promised = "".join(f"{name}: {what}\n" for name, what in (old | extended).items())
    return differences(promised, present)[0]


def test_nothing_in_its_surface_is_removed_or_changed(release):
    assert not breaks_of((release / "tests/surface/snapshot.txt").read_text(), describe())


@pytest.mark.parametrize(
    ("name", "present", "is_a_break"),
    [
        ("f", "def(a, b=1, c=2, *, d=3, e=4)", False),
        ("f", "def(a, c=2, b=1, *, d=3)", True),
        ("f", "def(a, b=2, *, d=3)", True),
        ("f", "def(a, b=1, *, d=3, e)", True),
        ("f", "def(a, b=1)", True),
        ("f", "attribute", True),
        ("anyzero.comm.Collectives.start", "def(a, b=1, *, d=3, e=4)", True),
    ],
)
def test_only_an_optional_argument_at_the_end_is_no_break(name, present, is_a_break):
    breaks = breaks_of(f"{name}: def(a, b=1, *, d=3)", f"{name}: {present}")
    assert bool(breaks) == is_a_break


# Its pickles


def names_that_differ(release):
    problems = []
    for (module, name), pickled in pickle.loads((release / "names.pickle").read_bytes()).items():
        try:
            assert pickle.loads(pickled) is getattr(import_module(module), name), "another object"
        except (AssertionError, AttributeError, ImportError) as error:
            problems.append(f"{module}.{name}: {error}")
    return problems


def test_its_pickles_of_classes_and_functions_give_todays(release):
    assert len(pickle.loads((release / "names.pickle").read_bytes())) > 150
    assert not run_alone(names_that_differ, release)


def assert_close(found, wanted):
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
    elif isinstance(wanted, torch.Tensor | float):
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)  # Muon works in bf16
    else:
        assert found == wanted


def objects_that_differ(release):
    samples_of(release)
    problems = []
    for label, (value, outcome) in pickle.loads((release / "objects.pickle").read_bytes()).items():
        try:
            use, wanted = pickle.loads(outcome)
            assert_close(use(pickle.loads(value)), wanted)
        except Exception:
            problems.append(f"{label}: {traceback.format_exc(limit=-2)}")
    return problems


def test_its_pickled_objects_do_what_they_did(release):
    assert len(pickle.loads((release / "objects.pickle").read_bytes())) > 50
    problems = run_alone(objects_that_differ, release)
    assert not problems, "\n".join(problems)


# Its checkpoint


def resume(release, stage):
    samples = samples_of(release)
    engine = samples.new_engine(stage)
    _, client_state = engine.load_checkpoint(release / "checkpoint", allow_pickle=True)
    assert client_state == {"epoch": 4, "status": anyzero.zero.ZeroParamStatus.INFLIGHT}
    assert engine.global_steps == 3
    return samples.train(engine, 2)


@pytest.mark.parametrize(("ranks", "stage"), [(2, 3), (3, 1)])
def test_its_checkpoint_trains_on_as_it_did(release, ranks, stage):
    wanted = torch.load(release / "weights.pt")["two steps later"]
    for weights in run_ranks(ranks, resume, release, stage):
        torch.testing.assert_close(weights, wanted, rtol=1e-4, atol=1e-5)


def run_script(script, *arguments):
    """What it prints, when it runs as the main program."""
    sys.path.insert(0, str(script.parent))
    sys.argv = list(map(str, [script, *arguments]))
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


def test_the_script_in_its_checkpoint_gives_the_weights(release, tmp_path):
    run_alone(run_script, release / "checkpoint/zero_to_fp32.py", release / "checkpoint", tmp_path)
    weights = torch.load(tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(weights, torch.load(release / "weights.pt")["saved"], rtol=0, atol=0)


def test_python_dash_m_runs_a_moved_module(release, tmp_path):
    command = "-m", "anyzero.utils.zero_to_fp32", release / "checkpoint", tmp_path
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "pytorch_model.bin").is_file()


# Its examples


def first_and_last_loss(output):
    return map(float, re.search(r"Loss: ([\d.]+) over.*?([\d.]+)\s+over", output, re.S).groups())


def test_its_readmes_script_learns(release, tmp_path):
    (script,) = code_blocks(release / "README.md", "python")
    (tmp_path / "train.py").write_text(script)
    output = run_ranks(2, run_script, tmp_path / "train.py")[0]
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (.*)$", output, re.M)]
    assert losses[-1] < 0.8 * losses[0]


def test_its_demo_learns(release):
    output = run_ranks(2, run_script, release / "examples/demo.py", "--steps=20")[0]
    first, last = first_and_last_loss(output)
    assert last < first - 1


def fine_tune_a_tiny_model(script, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = "the ranks each hold one shard".split()
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = GPT2Config(vocab_size=len(words), n_positions=64, n_embd=32, n_layer=1, n_head=2)
    GPT2LMHeadModel(sizes).save_pretrained(folder)
    (folder / "text").write_text(" ".join(words * 20))
    files = f"--model={folder}", f"--text={folder}/text", f"--output={folder}/tuned"
    return run_script(script, *files, "--length=8", "--lr=0.01")


def test_its_fine_tuning_learns(release, tmp_path):
    job = fine_tune_a_tiny_model, release / "examples/finetune.py", tmp_path
    first, last = first_and_last_loss(run_alone(*job, env={"HF_HUB_OFFLINE": "1"}))
    assert last < first / 2
    assert (tmp_path / "tuned/model.safetensors").is_file()


def files_of_plugin(accelerator, name):
    plugin = import_module(f"anyzero_{name}.plugin")
    assert plugin.anyzero_backend().name == name
    return plugin.__file__, sys.modules[type(accelerator).__module__].__file__


@pytest.mark.parametrize("name", ["mlu", "sdaa"])
def test_its_example_plugins_train_on_stand_ins(release, tmp_path, name):
    backend = OnStandIn(tmp_path, getattr(example_stand_ins, f"create_{name}"), without="fp64")
    package = release / f"examples/anyzero-{name}/src/anyzero_{name}"
    (backend.folder / package.name).symlink_to(package)
    for file in backend.run(files_of_plugin, name):
        assert Path(file).resolve().parent == package.resolve()
    backend.assert_trains(recipes=[Recipe(optimizer=adamw, clipping=0.3)])


# The backend that its scaffold generated


@pytest.fixture(scope="module")
def installed(release):
    """A folder that pip has compiled and installed it into."""
    install = "-m pip install --quiet --no-index --no-deps --no-build-isolation --target".split()
    subprocess.run([sys.executable, *install, release / "site", release / "acme"], check=True)
    return release / "site"


def test_its_generated_backend_trains_like_plain_torch(installed):
    recipe = Recipe(optimizer=adamw, clipping=0.5)
    job = call_within, installed, train_each, recipe, [0, 3]
    assert_matches_reference(recipe, run_ranks(2, *job, env={"DS_ACCELERATOR": "acme"}))


def test_its_generated_backend_conforms(installed):
    results = run_kit("acme", installed, ranks=2)
    assert results.passed, str(results)
    assert results["ops.norm.fp32"].passed and results["training.stage3.fp32"].passed
