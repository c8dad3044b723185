"""Lets a test run on a golden root, and on the same as this build writes it."""

import shutil
from pathlib import Path

import pytest


def golden_and_fresh(name, save):
    @pytest.fixture(params=["golden", "fresh"])
    def root(request, tmp_path):
        if request.param == "fresh":
            save(tmp_path)
        else:
            shutil.copytree(Path(__file__).parents[1] / "golden" / name, tmp_path, dirs_exist_ok=True)
        return tmp_path

    return root
