"""Models' configs, and searches over them, for the tests of choosing a mesh."""

import json

from anyzero.tools.plan.activations import Batch
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.meshes.search import Search
from anyzero.tools.plan.meshes.strategies import Request
from anyzero.tools.plan.models import model_from
from anyzero.tools.plan.setups import Training


def llama(width, hidden, layers, heads, key_heads, words):
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": words,
    }


_SMALL = llama(128, 384, 4, 4, 2, 512) | {"attn_implementation": "eager"}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_Z_LOSS = {"model_type": "bamba", "attn_layer_indices": [0, 1, 2, 3], "z_loss_coefficient": 0.0}
MODELS = {
    "small": _SMALL,
    "small tied": _SMALL | {"tie_word_embeddings": True, "vocab_size": 2048},
    "small mixture": _SMALL | _EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 2},
    "small with its own loss": _SMALL | _Z_LOSS | {"vocab_size": 4096},
    "28M": llama(512, 1408, 8, 8, 4, 4096),
    "1B": llama(2048, 8192, 16, 32, 8, 128256) | {"tie_word_embeddings": True},
    "8B": llama(4096, 14336, 32, 32, 8, 128256),
    "70B": llama(8192, 28672, 80, 64, 8, 128256),
    "671B": {"model_type": "deepseek_v3"},
}


def write_model(folder, name):
    (folder := folder / f"model {name}").mkdir(exist_ok=True)  # "8B" would be read as a count
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    return folder


def search_of(folder, request: Request, length, ranks, *, dtype="fp32", recomputes=False, **more):
    """On devices without kernels, as the simulated ones are here. `more` is for the cluster."""
    memory = more.pop("device_memory", 1 << 40)
    cluster = Cluster(ranks=ranks, **{"ranks_per_host": ranks} | more)
    machine = Machine(ranks, cluster.ranks_per_host, memory, 1 << 40, None, 0, dtype, False)
    training = Training(dtype, batch=Batch(1, length, recomputes))
    return Search(model_from(str(folder)), training, machine, cluster, request)
