"""Memory does not grow with the data set."""

import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np

import toolbox.formats.images


def test_ten_times_the_data_costs_only_its_listing(script, monkeypatch):
    few_labels = {"shots": "2"} if script.task == "panoptic" else {}  # it takes a census of those that it trains on
    reader = mock.Mock(wraps=toolbox.formats.images.read_planes)
    monkeypatch.setattr(toolbox.formats.images, "read_planes", reader)

    def peak_files_reads(folder):
        reader.reset_mock()
        tracemalloc.start()
        assert script.module.load_data(script.module.Config(data=str(folder), **few_labels), {})[1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, len(list(Path(folder).rglob("*.*"))), reader.call_count])

    shutil.copytree(script.data, "large")
    for path in [*Path("large").glob("train/*"), *Path("large").glob("*s/*.png")]:
        for i in range(10):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, path.with_stem(f"{path.stem}x{i}"))
    peak_files_reads(script.data)  # first imports are no part of the cost
    small = peak_files_reads(script.data)
    more_bytes, more_files, more_reads = peak_files_reads("large") - small
    assert more_reads < more_files / 10
    assert more_files >= 60 and more_bytes / more_files < 3000  # a decoded tiny image has 3,072 bytes or more
