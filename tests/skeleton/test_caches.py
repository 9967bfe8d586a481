"""Decoded samples are kept once, within bounds, and never change a result."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import SCRIPTS, assert_same_run, finish, import_file, start
from tiny_data import save, scene
from toolbox.fingerprint import Fingerprint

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
    return list(store_folder().glob("*/*/*"))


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


def test_processes_share_entries_whatever_the_comments_but_not_after_an_edit_to_a_helper():
    code = "import data, helper\n@data.stored\ndef f(x):\n    print('run')\n    return helper.make(x)\nprint(f(1))"
    printed = []
    for comment, gain in (("", 1), ("# a remark\n", 1), ("", 22)):
        Path("mine.py").write_text(comment + code)
        Path("helper.py").write_text(
            f"{comment}import numpy\nGAIN = {gain}\ndef make(x): return numpy.int32([x * GAIN])"
        )
        printed.append(finish(start([sys.executable, "mine.py"]))[0].split())
    assert printed == [["run", "[1]"], ["[1]"], ["run", "[22]"]]


def test_the_code_of_every_script_has_the_same_hash_in_every_process():
    code = f"""
import importlib
from toolbox.fingerprint import Fingerprint
for name in {[*SCRIPTS, "data"]}:
    for value in list(vars(importlib.import_module(name)).values()):
        if "remembered" in repr(getattr(value, "__code__", "")):
            print(Fingerprint(value).digest)
"""
    first, second = (finish(start([sys.executable, "-c", code]))[0] for _ in range(2))
    assert first == second and len(set(first.split())) > 10


def test_a_replaced_reader_neither_gets_nor_leaves_the_stock_entries(monkeypatch):
    path, read_image = save("a.png", scene()), data.read_image
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(data, "read_image", lambda *args: 255 - read_image(*args))
            assert np.array_equal(data.read_covering(path, 0, 48, 48), 255 - scene())
        assert np.array_equal(data.read_covering(path, 0, 48, 48), scene())


def test_an_edit_after_the_start_does_not_rename_the_loaded_codes_entries():
    code = "import data, numpy\n@data.stored\ndef f(): return numpy.int32([{}])"
    Path("mine.py").write_text(code.format(1))
    running = import_file(Path("mine.py").resolve(), "mine")
    Path("mine.py").write_text(code.format(22))
    assert running.f() == 1 and import_file(Path("mine.py").resolve(), "mine").f() == 22


def test_files_that_are_named_by_a_string_or_only_opened_count():
    @data.stored
    def read(weights):
        return np.int64([os.path.getsize(weights), int(Path(weights).with_suffix(".gain").read_text())])

    for weights, gain in (("a", 1), ("ab", 1), ("ab", 22)):
        for name, text in (("net.bin", weights), ("net.gain", str(gain))):
            if not Path(name).exists() or Path(name).read_text() != text:
                Path(name).write_text(text)
        assert read("net.bin").tolist() == [len(weights), gain]


def test_a_torn_or_flipped_entry_is_made_again(read):
    path = save("a.png", scene())
    read(path, 48)
    (entry,) = entries()
    whole = entry.read_bytes()
    for damaged in (whole[:1000], b"", whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:]):
        entry.write_bytes(damaged)
        assert np.array_equal(read(path, 48)[0], scene())


def test_an_idle_generation_makes_room(monkeypatch):
    monkeypatch.setenv("NANOVISION_CACHE_GB", "2e-5")
    data.stored(lambda: np.zeros(15_000, np.uint8))()
    (old,) = entries()
    newer = data.stored(lambda: np.ones(15_000, np.uint8))
    newer()
    assert entries() == [old]  # another run may still be using it
    os.utime(old.parents[1] / "ledger", (0, time.time() - 3600))
    newer()
    assert len(entries()) == 1 and not old.exists()


def test_when_off_the_store_reads_nothing_and_needs_no_home(read, reads, monkeypatch):
    path = save("a.png", scene())
    read(path, 48)
    monkeypatch.setenv("NANOVISION_CACHE_GB", "0")
    monkeypatch.setattr("toolbox.cache.store_folder", lambda: 1 / 0)
    read(path, 48)
    assert len(reads) == 2


def test_a_look_up_does_not_visit_every_frame_of_a_long_clip(monkeypatch):
    frames = tuple(Path(f"{i}.png") for i in range(1000))
    look_up = data.stored(lambda frames, i: np.int32([i]))
    look_up(frames, 0)
    monkeypatch.setattr(os, "stat", mock.Mock(wraps=os.stat))
    assert look_up(frames, 0) == 0 and os.stat.call_count < 10


@pytest.mark.parametrize(
    "code",
    [
        "class A:\n    _gain = {}\ndef f(): return A._gain",
        "class A:\n    @property\n    def gain(self): return {}\ndef f(): return A().gain",
        "import numpy\nTABLE = numpy.zeros(({}, 0))\ndef f(): return TABLE",
        "import logging, numpy\nload = object()\nLOG = logging.getLogger()\ndef f(): return LOG, numpy.load, {}",
    ],
    ids=["private", "property", "shape", "logger"],
)
def test_a_hash_follows_the_code_and_nothing_else(code):
    scopes = [{"__name__": "train_mine"} for _ in range(3)]
    for scope, gain in zip(scopes, (1, 1, 2)):
        exec(code.format(gain), scope)
    first, same, edited = (Fingerprint(scope["f"]).digest for scope in scopes)
    assert first == same != edited
