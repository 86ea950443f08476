"""Elastic sizes and schedules are those that DeepSpeed 0.18.8 gave, and bad configs are named."""

import json
import re
from pathlib import Path

import pytest

from anyzero.compat import elasticity
from anyzero.config import BatchSizes, parse_config
from anyzero.config.batch import allows_ranks
from anyzero.errors import AnyzeroWarning, ConfigError
from tests.data import drawn

RECORDED = json.loads(Path(__file__).with_name("deepspeed_answers.json").read_text())
ELASTIC = {"enabled": True, "max_train_batch_size": 50, "micro_batch_sizes": [2, 4]}


def differences(kind, recorded):
    for seed, (ours, theirs) in enumerate(
        zip(drawn.answers("anyzero", kind, len(recorded)), recorded, strict=True)
    ):
        if any(a != b for a, b in zip(ours, theirs, strict=True) if b != "crash"):
            yield seed, ours, theirs


@pytest.mark.parametrize("kind", drawn.KINDS)
def test_the_answers_are_deepspeeds(kind):
    assert list(differences(kind, RECORDED[kind])) == []


def test_the_section_chooses_the_three_sizes():
    config = parse_config({"elasticity": ELASTIC | {"version": 0.1}})
    assert BatchSizes.resolve(config, 3) == BatchSizes(48, 4, 4, 3)
    assert BatchSizes.resolve(config, 8) == BatchSizes(48, 2, 3, 8)
    with pytest.raises(ConfigError, match=r"not allow 5 ranks.*\[1, 2, 3, 4, 6, 8, 12, 24\]"):
        BatchSizes.resolve(config, 5)


def test_batch_sizes_beside_it_are_refused_or_replaced():
    with pytest.raises(ConfigError, match="the config gives train_batch_size"):
        BatchSizes.resolve(parse_config({"elasticity": ELASTIC, "train_batch_size": 8}), 2)
    section = ELASTIC | {"ignore_non_elastic_batch_info": True}
    config = parse_config({"elasticity": section, "train_batch_size": 8})
    assert BatchSizes.resolve(config, 2).total == 48


def test_a_trainer_is_told_of_the_sizes_that_replace_its_own():
    keys = {"elasticity": ELASTIC | {"ignore_non_elastic_batch_info": True}}
    config = parse_config(keys | {"train_micro_batch_size_per_gpu": 8})
    with pytest.warns(AnyzeroWarning, match="micro-batch of 4 and 6 accumulation steps"):
        BatchSizes.resolve(config, 2)


def test_uneven_batches_keep_the_accumulation_that_is_given():
    config = parse_config({"train_batch_size": 12, "gradient_accumulation_steps": 4})
    assert BatchSizes.resolve(config, 2, may_be_uneven=True) == BatchSizes(12, 2, 4, 2)


def test_a_scheduler_that_planned_with_another_section_is_noticed(monkeypatch):
    other = ELASTIC | {"max_train_batch_size": 60}
    monkeypatch.setenv("DEEPSPEED_ELASTICITY_CONFIG", json.dumps(other))
    with pytest.raises(elasticity.ElasticityConfigError, match="has planned with 60"):
        BatchSizes.resolve(parse_config({"elasticity": ELASTIC}), 2)


@pytest.mark.parametrize(
    ("keys", "allowed"),
    [
        ({"elasticity": ELASTIC}, [1, 2, 3, 4, 6, 8]),
        ({"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}, [1, 2, 3, 6]),
        ({"train_batch_size": 12, "checkpoint": {"auto_dir": "run"}}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"train_batch_size": 3, "tensor_parallel": {"autotp_size": 2}}, [2, 6]),
    ],
)
def test_the_numbers_of_ranks_that_a_config_allows(keys, allowed):
    assert [n for n in range(1, 9) if allows_ranks(parse_config(keys), n)] == allowed


def test_ds_elastic(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps({"elasticity": ELASTIC}))
    elasticity.main(["-c", str(path), "-w", "8"])
    assert re.search(r"size \.+ 48\n.*\[1, 2, 3.*\nmicro_batch_size \.+ 2", capsys.readouterr().out)
    path.write_text("{}")
    with pytest.raises(SystemExit, match="no elasticity section"):
        elasticity.main(["-c", str(path)])


def sampling(**parts):
    return {"data_efficiency": {"enabled": True, "data_sampling": parts}}


ON = {"enabled": True}
LINEAR = {"min_difficulty": 1, "max_difficulty": 9, "schedule_type": "fixed_linear"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"elasticity": ON}, "should give max_train_batch_size"),
        ({"elasticity": ELASTIC | {"micro_batch_sizes": [0]}}, "greater than 0"),
        ({"elasticity": ELASTIC | {"version": 0.3}}, "0.1 or 0.2"),
        ({"curriculum_learning": ON | LINEAR}, "schedule_config.total_curriculum_step"),
        (sampling(dynamic_batching=ON), "dynamic_batching.max_tokens"),
        (sampling(dynamic_batching=ON, curriculum_learning=ON), "not both"),
        (sampling(curriculum_learning=ON | {"curriculum_metrics": {"m": {}}}), "m.min_difficulty"),
        ({"data_efficiency": ON | {"data_routing": {"random_ltd": ON}}}, "random_ltd_layer_id"),
    ],
)
def test_a_bad_section_is_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(keys)


def test_a_part_of_a_section_that_is_off_says_so():
    with pytest.warns(AnyzeroWarning, match=r"random_ltd' has no effect.*efficiency\.enabled"):
        parse_config({"data_efficiency": {"data_routing": {"random_ltd": ON}}})
