"""Leaf modules that are chosen by their place in the model."""

import pytest

from anyzero import utils
from tests.support.models import LanguageModel


def test_leaves_are_found_by_name_or_by_suffix():
    model = LanguageModel(depth=2)
    found = utils.set_z3_leaf_modules_by_name(model, ["norm", "gate"], raise_if_not_found=False)
    assert found == ([model.norm], ["gate"])
    ups = [block.up for block in model.blocks]
    assert utils.set_z3_leaf_modules_by_suffix(model, [".up", "1.up"]) == (ups, [])
    utils.set_z3_leaf_modules_by_name(model, ["blocks.0.up"], flag=False)
    with pytest.raises(ValueError, match="gate"):
        utils.set_z3_leaf_modules_by_suffix(model, ["head", "gate"])
    assert list(filter(utils.z3_leaf_module, model.modules())) == [ups[1], model.norm]
