"""A private directory may lie in a grant, where a command can change the way to it."""

import os
from pathlib import Path

import pytest

from safemcp.core.process.scratch import remove_scratch


@pytest.fixture
def scratch(tmp_path):
    for top in ("temp", "outside"):
        (tmp_path / top / "scratch/inner").mkdir(parents=True)
        (tmp_path / top / "scratch/inner/file").touch()
    return tmp_path / "temp/scratch"


def test_it_is_removed_whatever_its_modes(scratch):
    for directory in (scratch / "inner", scratch):
        directory.chmod(0)
    remove_scratch(str(scratch))
    assert os.listdir(scratch.parent) == []


@pytest.mark.parametrize("swapped", ["", "scratch"])
def test_a_link_that_arrives_just_before_the_first_open_is_not_followed(scratch, tmp_path, monkeypatch, swapped):
    def swap_and_open(*arguments, **options):
        monkeypatch.undo()
        Path(tmp_path, "temp", swapped).rename(tmp_path / "moved")
        Path(tmp_path, "temp", swapped).symlink_to(tmp_path / "outside" / swapped)
        return os.open(*arguments, **options)

    monkeypatch.setattr(os, "open", swap_and_open)
    remove_scratch(str(scratch))
    assert (tmp_path / "moved").exists()
    assert (tmp_path / "outside/scratch/inner/file").exists()
