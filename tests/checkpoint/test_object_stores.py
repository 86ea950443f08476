"""A mount that cannot rename is named as the cause."""

import errno
import os
from unittest import mock

import pytest

from anyzero.errors import CheckpointError
from tests.support.parity import Recipe
from tests.support.ranks import run_ranks


def save_where_nothing_is_renamed(folder):
    engine = Recipe().new_engine(3)
    refusal = OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))  # as Mountpoint for S3 gives
    with (
        mock.patch("pathlib.Path.replace", side_effect=refusal),
        pytest.raises(CheckpointError, match=r"cannot rename a file.*Save to a disk"),
    ):
        engine.save_checkpoint(folder)


def test_every_rank_hears_that_the_file_system_cannot_rename(tmp_path):
    run_ranks(2, save_where_nothing_is_renamed, tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))
