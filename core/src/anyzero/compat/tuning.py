"""The schedules' names and keys as constants, and the flags that choose a schedule."""

from argparse import ArgumentParser, Namespace
from typing import Any

LR_SCHEDULE = "lr_schedule"

LR_RANGE_TEST = "LRRangeTest"
LR_RANGE_TEST_MIN_LR = "lr_range_test_min_lr"
LR_RANGE_TEST_STAIRCASE = "lr_range_test_staircase"
LR_RANGE_TEST_STEP_RATE = "lr_range_test_step_rate"
LR_RANGE_TEST_STEP_SIZE = "lr_range_test_step_size"

ONE_CYCLE = "OneCycle"
CYCLE_FIRST_STAIR_COUNT = "cycle_first_stair_count"
CYCLE_FIRST_STEP_SIZE = "cycle_first_step_size"
CYCLE_MAX_LR = "cycle_max_lr"
CYCLE_MAX_MOM = "cycle_max_mom"
CYCLE_MIN_LR = "cycle_min_lr"
CYCLE_MIN_MOM = "cycle_min_mom"
CYCLE_SECOND_STAIR_COUNT = "cycle_second_stair_count"
CYCLE_SECOND_STEP_SIZE = "cycle_second_step_size"
DECAY_LR_RATE = "decay_lr_rate"
DECAY_MOM_RATE = "decay_mom_rate"
DECAY_STEP_SIZE = "decay_step_size"

WARMUP_LR = "WarmupLR"
WARMUP_DECAY_LR = "WarmupDecayLR"
WARMUP_COSINE_LR = "WarmupCosineLR"
COS_MIN_RATIO = "cos_min_ratio"
TOTAL_NUM_STEPS = "total_num_steps"
WARMUP_MAX_LR = "warmup_max_lr"
WARMUP_MIN_LR = "warmup_min_lr"
WARMUP_MIN_RATIO = "warmup_min_ratio"
WARMUP_NUM_STEPS = "warmup_num_steps"
WARMUP_TYPE = "warmup_type"
WARMUP_LINEAR_RATE = "linear"
WARMUP_LOG_RATE = "log"

__all__ = [*filter(str.isupper, dir()), "add_tuning_arguments", "get_config_from_args"]

# Each schedule's flags, with DeepSpeed's defaults. A count of -1 is one that was not given.
_WARMUP = {WARMUP_NUM_STEPS: 1000, WARMUP_TYPE: WARMUP_LOG_RATE}
_WARMUP_RATES = {WARMUP_MIN_LR: 0.0, WARMUP_MAX_LR: 0.001}
_FLAGS: dict[str, dict[str, Any]] = {
    LR_RANGE_TEST: {
        LR_RANGE_TEST_MIN_LR: 0.001,
        LR_RANGE_TEST_STAIRCASE: False,
        LR_RANGE_TEST_STEP_RATE: 1.0,
        LR_RANGE_TEST_STEP_SIZE: 1000,
    },
    ONE_CYCLE: {
        CYCLE_FIRST_STAIR_COUNT: -1,
        CYCLE_FIRST_STEP_SIZE: 1000,
        CYCLE_MAX_LR: 0.1,
        CYCLE_MAX_MOM: 0.9,
        CYCLE_MIN_LR: 0.01,
        CYCLE_MIN_MOM: 0.8,
        CYCLE_SECOND_STAIR_COUNT: -1,
        CYCLE_SECOND_STEP_SIZE: -1,
        DECAY_LR_RATE: 0.0,
        DECAY_MOM_RATE: 0.0,
        DECAY_STEP_SIZE: 1000,
    },
    WARMUP_LR: _WARMUP | _WARMUP_RATES,
    WARMUP_DECAY_LR: _WARMUP | _WARMUP_RATES,
    WARMUP_COSINE_LR: _WARMUP | {WARMUP_MIN_RATIO: 0.01, COS_MIN_RATIO: 0.01},
}


def add_tuning_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add `--lr_schedule`, and a flag for each setting of each schedule."""
    group = parser.add_argument_group("learning-rate schedule")
    group.add_argument(f"--{LR_SCHEDULE}", help=f"one of {', '.join(_FLAGS)}")
    group.add_argument("--cycle_momentum", action="store_true", help="for the script's own use")
    defaults = {name: default for flags in _FLAGS.values() for name, default in flags.items()}
    for name, default in defaults.items():
        users = "for " + ", ".join(schedule for schedule, own in _FLAGS.items() if name in own)
        if isinstance(default, bool):
            group.add_argument(f"--{name}", action="store_true", help=users)
        else:
            group.add_argument(f"--{name}", type=type(default), default=default, help=users)
    return parser


def get_config_from_args(args: Namespace) -> tuple[dict[str, Any], None] | tuple[None, str]:
    """The config's `scheduler` section for those flags, or the reason why there is none."""
    schedule = getattr(args, LR_SCHEDULE, None)
    if schedule not in _FLAGS:
        return None, f"--{LR_SCHEDULE} must be one of {', '.join(_FLAGS)}, not {schedule}."
    given = {name: getattr(args, name, None) for name in _FLAGS[schedule]}
    params = {name: value for name, value in given.items() if value not in (None, -1)}
    return {"type": schedule, "params": params}, None
