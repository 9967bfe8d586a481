import gc
import os

import pytest
import torch
from helpers import SCRIPTS, Script
from tiny_data import write_tiny_data

from toolbox.formats.messages import warn_once

os.environ["OMP_NUM_THREADS"] = "1"  # sums depend on the number of threads
torch.set_num_threads(1)
gc.set_threshold(100_000)  # as in startup/sitecustomize.py


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("data.SPARE_BYTES", 0)
    warn_once.cache_clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def hidden_gpus(request, monkeypatch):
    """Tests of exact bits and of many ranks run on the CPU. Those marked `gpu` take a GPU if there is one."""
    torch.cuda.is_available()  # the driver reads the environment once, and must do so before it is changed
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A script by its file stem, with tiny settings and a tiny data set on disk."""
    made = {}

    def get(stem):
        if stem not in made:
            made[stem] = Script(stem, tmp_path_factory.mktemp(stem))
            write_tiny_data(made[stem].task, made[stem].data)
        return made[stem]

    return get


@pytest.fixture(params=SCRIPTS)
def script(request, tiny):
    """Every train_*.py in turn, a user's copy included."""
    return tiny(request.param)
