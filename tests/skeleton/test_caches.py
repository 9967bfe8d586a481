"""Decoded samples are kept once, within bounds, and never change a result."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, finish, start
from tiny_data import save, scene

import data
from toolbox.cache import cached, share_cache, store_folder, stored
from toolbox.files import BadFile
from toolbox.images import read_image, resize


@pytest.fixture
def reads():
    return []


@pytest.fixture
def read(reads):
    @stored
    def read(path, size):
        reads.append(path)
        return resize(read_image(path), size, size), None, np.float32([size])

    return read


def entries():
    return list(store_folder().glob("*/*"))


def test_an_entry_is_used_until_its_file_or_arguments_change(read, reads):
    path = save("a.bmp", scene(0))
    first, again = read(path, 48), read(path, 48)
    assert len(reads) == 1 and np.array_equal(again[0], scene(0)) and again[1] is None and again[2] == first[2]
    assert read(path, 8)[0].shape == (8, 8, 3)
    old = path.stat()
    save(path, scene(1))  # of the same size, and made to look as old
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert np.array_equal(read(path, 48)[0], scene(1))
    path.unlink()
    with pytest.raises(BadFile):
        read(path, 48)


def test_processes_share_entries_and_edited_code_does_not():
    Path("mine.py").write_text(
        "import data\n@data.stored\ndef f(x):\n    print('run')\n    return data.np.ones(x)\nf(3)"
    )
    printed = [finish(start([sys.executable, "mine.py"]))[0] for _ in range(2)]
    Path("mine.py").write_text(Path("mine.py").read_text() + "\n# edited")
    assert [*printed, finish(start([sys.executable, "mine.py"]))[0]] == ["run\n", "", "run\n"]


def test_a_torn_entry_is_made_again(read):
    path = save("a.png", scene())
    read(path, 48)
    (entry,) = entries()
    for length in (1000, 0):
        os.truncate(entry, length)
        assert np.array_equal(read(path, 48)[0], scene())


def test_the_store_is_bounded_and_says_so(read, monkeypatch, capsys):
    monkeypatch.setenv("NANOVISION_CACHE_GB", "2e-5")
    for i in range(5):
        assert np.array_equal(read(save(f"{i}.png", scene(i)), 48)[0], scene(i))
    assert len(entries()) == 2 and sum(path.stat().st_size for path in entries()) <= 20_000
    assert capsys.readouterr().err.count("no room") == 1


def test_a_store_that_cannot_be_written_is_named(read, monkeypatch, capsys):
    monkeypatch.setenv("NANOVISION_CACHE", str(save("a.png", scene())))
    assert np.array_equal(read(Path("a.png"), 48)[0], scene())
    assert "a.png: cannot keep" in capsys.readouterr().err


def test_ten_times_the_workers_cache_no_more(monkeypatch):
    monkeypatch.setattr(data, "MACHINE_CACHE_BYTES", 80_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    for processes_a_rank in (2, 20):
        monkeypatch.setattr(data, "cached_bytes", 0)
        share_cache(workers=processes_a_rank - 1)
        make = cached(lambda i: np.zeros(1000, np.uint8))
        kept = sum(make(i) is make(i) for i in range(100))
        assert 4 * processes_a_rank * kept * 1000 == 80_000


def test_a_run_is_the_same_without_the_store_and_with_it_cold_or_warm(script, monkeypatch):
    monkeypatch.setattr(data, "CACHE_BYTES", 0)
    script.train("--out_dir=cold")
    script.train("--out_dir=warm")
    monkeypatch.setenv("NANOVISION_CACHE", "unused")
    monkeypatch.setenv("NANOVISION_CACHE_GB", "0")
    script.train("--out_dir=without")
    assert_same_run("cold", "without")
    assert_same_run("warm", "without")
    assert not Path("unused").exists()
