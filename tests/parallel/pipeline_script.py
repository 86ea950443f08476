"""A script for DeepSpeed's pipelines, which runs under DeepSpeed itself and under anyzero."""

import sys
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH = 31, 8
CASES = {
    "by parameters": {},
    "uniform": {"partition_method": "uniform"},
    "by type": {"partition_method": "type:linear"},
    "checkpoints": {"activation_checkpoint_interval": 2, "checkpointable_layers": ["Linear"]},
}
MEMBERS = (
    "stage_id num_stages micro_batches micro_batch_size prev_stage next_stage is_pipe_parallel "
    "is_data_parallel is_model_parallel global_steps global_samples dp_world_size"
)
SCHEDULES = ("TrainSchedule", "InferenceSchedule", "DataParallelSchedule", "DualPipeVSchedule")


def layers_of(pipe):
    def words(**options):
        return pipe.TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH, **options)

    sizes = [(WIDTH, WIDTH), (WIDTH, 40), (40, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)]
    layers = [pipe.LayerSpec(nn.Linear, *size) for size in sizes]
    head = words(forward_fn=lambda module, x: F.linear(x, module.weight))
    return [words(), *layers[:3], torch.tanh, nn.Dropout(0.2), *layers[3:], head]


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batches():
    generator = torch.Generator().manual_seed(0)
    while True:
        yield tuple(torch.randint(WORDS, (2, 2, 6), generator=generator))


def train(library, pipe, arguments):
    # DeepSpeed's own seed_fn fails on the NumPy integers that its balanced partitions give.
    seeding = {"seed_layers": True, "seed_fn": torch.manual_seed}
    model = pipe.PipelineModule(layers_of(pipe), 2, loss_fn=loss_of, **seeding, **arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
    engine, *_ = library.initialize(model=model, optimizer=optimizer, config=config)
    data = batches()
    losses = [engine.train_batch(data) for _ in range(3)] + [engine.eval_batch(data)]
    numbers = {name: p.detach().clone() for name, p in model.named_parameters() if p.numel()}
    facts = {name: getattr(engine, name) for name in MEMBERS.split()}
    facts["parts"] = [int(bound) for bound in model.parts]
    facts["ends"] = engine.is_first_stage(), engine.is_last_stage()
    facts["grid"] = engine.mpu.get_pipe_parallel_rank(), engine.grid.get_model_parallel_rank()
    return facts, numbers | {"losses": torch.tensor([float(loss) for loss in losses])}


def steps_of(schedule):
    return [[(command.name, command.kwargs) for command in step] for step in schedule]


def main(package):
    library, pipe = import_module(package), import_module(f"{package}.pipe")
    library.init_distributed("gloo")
    facts, results = {}, {}
    for name, arguments in CASES.items():
        facts[name], results[name] = train(library, pipe, arguments)
    schedules = import_module(f"{package}.runtime.pipe.schedule")
    for name in SCHEDULES:
        facts[name] = [steps_of(getattr(schedules, name)(9, 4, stage)) for stage in range(4)]
    return results | {"facts": facts}


if __name__ == "__main__":
    ops = import_module("deepspeed.ops")
    ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
    torch.save(main("deepspeed"), Path(sys.argv[1], f"rank{dist.get_rank()}.pt"))
