from pathlib import Path

import pytest

from anyzero.config import parse_config
from anyzero.errors import AnyzeroWarning, ConfigError

pytestmark = pytest.mark.filterwarnings("error")


def config_at(stage, **keys):
    return parse_config({"zero_optimization": {"stage": stage, **keys}})


def test_the_sections_take_effect_and_no_buffer_is_too_small():
    nvme = {"device": "nvme", "nvme_path": "~/swap", "buffer_count": 0, "buffer_size": 1}
    config = config_at(3, offload_optimizer={"device": "cpu", "ratio": 0.3}, offload_param=nvme)
    assert (config.optimizer_offload.device, config.optimizer_offload.ratio) == ("cpu", 0.3)
    assert config.parameter_offload.nvme_path == Path.home() / "swap"


@pytest.mark.parametrize("old_name", ["cpu_offload_param", "cpu_offload_params"])
def test_old_names_map_onto_the_sections(old_name):
    config = config_at(3, cpu_offload=True, cpu_offload_use_pin_memory=False, **{old_name: True})
    for section in (config.optimizer_offload, config.parameter_offload):
        assert (section.device, section.pin_memory) == ("cpu", False)


def test_the_present_name_wins_over_the_old_one():
    with pytest.warns(AnyzeroWarning, match="cpu_offload' has no effect, because"):
        config = config_at(2, cpu_offload=True, offload_optimizer={"device": "none"})
    assert not config.optimizer_offload.enabled


@pytest.mark.parametrize(
    ("stage", "key", "value"),
    [
        (2, "offload_param", {"device": "nvme"}),
        (2, "cpu_offload_param", True),
        (0, "offload_optimizer", {"device": "cpu"}),
        (0, "cpu_offload", True),
    ],
)
def test_offload_at_too_low_a_stage_is_said_to_have_no_effect(stage, key, value):
    with pytest.warns(AnyzeroWarning, match=f"{key}' has no effect at stage {stage}"):
        config = config_at(stage, **{key: value})
    assert not config.optimizer_offload.enabled
    assert not config.parameter_offload.enabled


@pytest.mark.parametrize("key", ["offload_optimizer", "offload_param"])
@pytest.mark.parametrize("path", [None, "", "auto"])
def test_nvme_needs_a_path(key, path):
    with pytest.raises(ConfigError, match=f"{key}.nvme_path must name a folder"):
        config_at(3, **{key: {"device": "nvme", "nvme_path": path}})
