"""Finding files, reading lists, and keeping inputs safe."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import refusal
from tiny_data import forget_notices, save, scene

import data
from configurator import UserError
from data import write_bytes, write_json
from predict.jobs import list_inputs
from toolbox.formats.files import BadFile, list_files, read_json, read_list, replacing
from toolbox.formats.images import read_image
from toolbox.formats.video import is_video

PHOTO = scene()[:37, :45]


def test_bad_inputs_are_named(script):
    Path("in").mkdir()
    assert re.match("error: in: .* nothing$", refusal(script.predict, "in"))
    save("in/a.jpg", scene())
    whole = save("in/b.JPG", scene()).read_bytes()
    Path("in/b.JPG").write_bytes(whole[: len(whole) // 2])
    assert "in/b.JPG" in refusal(script.predict, "in")
    save("in/a.png", PHOTO)
    assert "in/a.jpg and in/a.png" in refusal(script.predict, "in")


def test_predict_never_overwrites_its_inputs(script):
    folder = Path("work/panoptic" if script.task == "panoptic" else "work")
    paths = [save(folder / f"{name}.png", PHOTO) for name in ("000001", "000001_warped")]
    before = [path.read_bytes() for path in paths]
    assert "would be overwritten" in refusal(script.predict, folder, "--output=work")
    assert [path.read_bytes() for path in paths] == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_lists_and_json_as_windows_and_spreadsheets_save_them(encoding):
    Path("list.txt").write_bytes('a\\b.jpg\r\n\r\n"é c.jpg",,\r\n d.jpg ;\r\n;;\r\n'.encode(encoding))
    assert read_list(Path("list.txt")) == ["a/b.jpg", "é c.jpg", "d.jpg"]
    Path("a.json").write_bytes(
        json.dumps({"é": 1}, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    assert read_json(Path("a.json")) == {"é": 1}


def test_names_sort_naturally():
    for name in ("f10", "f2", "f1"):
        save(f"{name}.png", PHOTO)
    assert [path.stem for path in list_files(Path())] == ["f1", "f2", "f10"]


def test_phone_formats_are_read_and_whatever_is_skipped_is_named_once(capsys):
    forget_notices()
    for name in ("a.jpg", "b.avif", "c.jfif", "d.gif", "older/e.png"):
        save(f"in/{name}", PHOTO)
    for name in ("f.HEIC", "g.dng", "notes.txt", ".DS_Store"):
        Path("in", name).write_bytes(b"something")
    for _ in range(2):
        inputs = list_inputs("in", "input")
    assert list(inputs) == ["a", "b", "c", "d"]
    for path in inputs.values():
        assert not is_video(path) and np.abs(read_image(path).astype(int) - PHOTO).mean() < 10
    assert capsys.readouterr().err.splitlines() == [
        "in: skipped 2 (f.HEIC, g.dng): this picture format is not read; convert to PNG, JPEG or TIFF",
        "in: skipped 1 (notes.txt): this script reads no such files",
        "in: skipped 1 (older): predict does not look into subfolders",
    ]
    with pytest.raises(BadFile, match="f.HEIC.*convert to"):
        read_image(Path("in/f.HEIC"))


def listed(folder):
    return sorted(path.name for path in list_files(Path(folder), deep=True))


def test_link_loops_neither_hang_nor_leak_validation_into_training(capsys):
    forget_notices()
    for name in ("set/train/a/1.png", "set/train/b/2.png", "set/val/3.png", "elsewhere/4.png"):
        save(name, PHOTO)
    links = {"up": "..", "here": ".", "a/to_b": "../b", "b/to_a": "../a", "more": "../../elsewhere", "self": "self"}
    for name, target in links.items():
        Path("set/train", name).symlink_to(target)
    assert listed("set/train") == ["1.png", "2.png", "4.png"]
    assert listed("set") == ["1.png", "2.png", "3.png", "4.png"]
    assert "set/train/up: skipped" in capsys.readouterr().err


def test_a_loop_changes_no_script_s_splits(script):
    def names(folder):
        _, val, _ = script.module.load_data(script.module.Config(data=folder), {})
        return [item.name for item in val]

    shutil.copytree(script.data, "set")
    before = names("set")
    for folder in [path for path in Path("set").rglob("*") if path.is_dir()]:
        (folder / "loop").symlink_to(Path("set").absolute())
    assert names("set") == before


def test_an_unreadable_subfolder_is_skipped_with_a_notice(monkeypatch, capsys):
    forget_notices()
    save("set/1.png", PHOTO)
    save("set/lost+found/2.png", PHOTO)
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "lost+found")  # chmod would not stop root
    assert listed("set") == ["1.png"]
    assert "lost+found: skipped" in capsys.readouterr().err


def test_an_unknown_layout_is_described():
    for name in ("a.tif", "b.tif", "a_seg.png", "raw/c.png"):
        save(f"set/{name}", PHOTO)
    cfg = SimpleNamespace(mode="train", data="set", val_data="", max_samples=0)
    with pytest.raises(UserError, match=r"found 1 folder \(raw/\), 2 \.tif files, 1 \.png file$"):
        data.load_splits(lambda root: ([], []), cfg)


def test_data_may_be_one_video_only_where_the_script_says_so():
    Path("clip.mp4").touch()
    cfg = SimpleNamespace(mode="eval", data="clip.mp4", val_data="", max_samples=0)
    assert data.load_splits(lambda root: ([], [root]), cfg, may_be_video=True) == ([], [Path("clip.mp4")])
    with pytest.raises(UserError, match="clip.mp4: is a file, and a folder is needed"):
        data.load_splits(lambda root: ([], [root]), cfg)


def test_two_writers_of_one_output_do_not_mix():
    path = Path("x" * 250 + ".txt")  # a name holds 255 bytes
    with replacing(path) as slow:
        slow.write_text("slow")
        with replacing(path) as quick:
            quick.write_text("quick")
        assert path.read_text() == "quick"
    assert path.read_text() == "slow" and list(Path().iterdir()) == [path]


def test_killed_saves_leave_one_file_and_the_next_save_none(monkeypatch):
    with monkeypatch.context() as killed:  # neither renamed nor cleaned up
        killed.setattr(Path, "replace", lambda *args: None)
        killed.setattr(Path, "unlink", lambda *args, **options: None)
        for _ in range(3):
            write_bytes(Path("last.pt"), b"lost")
    assert len(os.listdir()) == 1
    write_bytes(Path("last.pt"), b"whole")
    assert os.listdir() == ["last.pt"]


def test_json_is_always_valid():
    value = {"a": np.float32("nan"), "b": (np.int64(1), -np.inf), "c": np.array([[0.5, np.nan]]), "d": '"NaN"'}
    write_json(Path("a.json"), value)
    assert json.loads(Path("a.json").read_text()) == {"a": None, "b": [1, None], "c": [[0.5, None]], "d": '"NaN"'}
