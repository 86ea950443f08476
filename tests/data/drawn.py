"""What a package answers for seeded, random elastic configs and schedules.

With DeepSpeed 0.18.8 on the path, this writes `deepspeed_answers.json` again:

    python -m tests.data.drawn 120 tests/data/deepspeed_answers.json
"""

import json
import os
import random
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

_PIPELINE = "runtime.data_pipeline"


def elastic_case(draw):
    per_host = draw.choice([1, 1, 2, 4, 8])
    fewest = draw.choice([1, 1, 2, 3, 8, 32])
    section = {
        "enabled": True,
        "max_train_batch_size": draw.choice([draw.randint(8, 300), draw.randint(300, 5000)]),
        "micro_batch_sizes": draw.sample(range(1, 18), draw.randint(1, 4)),
        "min_gpus": fewest,
        "max_gpus": fewest + draw.choice([0, 5, 40, 10000]),
        "prefer_larger_batch": draw.random() < 0.7,
        "version": draw.choice([0.1, 0.2, 0.2]),
        "num_gpus_per_node": per_host,
        "model_parallel_size": draw.choice([1, 1, 1, 1, 2]),
    }
    return section, per_host * draw.randint(1, 12) + (draw.random() < 0.1)


def elastic_answers(package, draw):
    compute = import_module(f"{package}.elasticity").compute_elastic_config
    section, ranks = elastic_case(draw)
    calls = [{"world_size": ranks}, {}, {"return_microbatch": True}]
    answers = []
    # For version 0.1, DeepSpeed divides by zero in the third.
    for options in calls[: 2 if section["version"] == 0.1 else 3]:
        try:
            with mock.patch.dict(os.environ, WORLD_SIZE=str(ranks)):
                size, counts, *micro = compute({"elasticity": section}, "0.18.8", **options)
            answers.append([size, list(map(int, counts or [])), *micro])
        except TypeError:  # DeepSpeed's own fault, where no number of hosts suits
            answers.append("crash")
        except Exception as error:
            answers.append("ranks" if "WorldSize" in type(error).__name__ else "error")
    return answers


def curriculum_answers(package, draw):
    module = import_module(f"{package}.{_PIPELINE}.curriculum_scheduler")
    least, total, stages = draw.randint(1, 128), draw.randint(1, 3000), draw.randint(1, 5)
    scheduler = module.CurriculumScheduler(
        {
            "min_difficulty": least,
            "max_difficulty": least + draw.randint(0, 4000),
            "schedule_type": draw.choice(["fixed_linear", "fixed_root", "fixed_discrete"]),
            "schedule_config": {
                "total_curriculum_step": total,
                "difficulty_step": draw.choice([1, 3, 8, 16, 64]),
                "root_degree": draw.choice([1, 2, 3, 1.5]),
                "difficulty": sorted(draw.sample(range(1, 3000), stages + 1)),
                "max_step": sorted(draw.sample(range(1, total + 6), stages)),
            },
        }
    )
    difficulties = [scheduler.update_difficulty(step) for step in range(1, total + 10)]
    return _summary(difficulties)


def dropping_answers(package, draw):
    module = import_module(f"{package}.{_PIPELINE}.data_routing.scheduler")
    least, steps = draw.randint(1, 512), draw.randint(1, 2000)
    shape = {"require_steps": steps, "seq_per_step": draw.choice([1, 8, 16])}
    scheduler = module.RandomLTDScheduler(
        {
            "total_layer_num": 12,
            "random_ltd_layer_num": draw.randint(1, 12),
            "global_batch_size": draw.randint(1, 512),
            "layer_token_lr_schedule": {"enabled": False},
            "random_ltd_schedule": {
                "min_value": least,
                "max_value": least + draw.randint(0, 2000),
                "schedule_type": "fixed_linear",
                "schedule_config": shape,
            },
        }
    )
    kept = []
    for step in range(steps + 10):
        scheduler.update_seq(step)
        kept.append(scheduler.get_current_seq())
    return [*_summary(kept), scheduler.state_dict()["consumed_layer_tokens"]]


def _summary(values):
    """A few of the values, and a sum that changes if any one does."""
    weighted = sum(step * value for step, value in enumerate(values, start=1))
    return [*values[:: len(values) // 3], values[-1], weighted]


KINDS = {"elastic": elastic_answers, "curriculum": curriculum_answers, "ltd": dropping_answers}


def answers(package, kind, count):
    return [KINDS[kind](package, random.Random(seed)) for seed in range(count)]


if __name__ == "__main__":
    found = {kind: answers("deepspeed", kind, int(sys.argv[1])) for kind in KINDS}
    Path(sys.argv[2]).write_text(json.dumps(found, separators=(",", ":")) + "\n")
