"""Finding files, reading lists, and keeping inputs safe."""

import json
from pathlib import Path

import pytest
from helpers import refusal
from tiny_data import save, scene

import data

PHOTO = scene()[:37, :45]


def test_bad_inputs_are_named(script):
    Path("in").mkdir()
    assert "in: no images" in refusal(script.predict, "in")
    save("in/a.jpg", scene(0, 128))
    whole = save("in/b.JPG", scene(0, 128)).read_bytes()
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
    assert data.read_list(Path("list.txt")) == ["a/b.jpg", "é c.jpg", "d.jpg"]
    Path("a.json").write_bytes(
        json.dumps({"é": 1}, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    assert data.read_json(Path("a.json")) == {"é": 1}


def test_names_sort_naturally():
    for name in ("f10", "f2", "f1"):
        save(f"{name}.png", PHOTO)
    assert [path.stem for path in data.list_files(Path())] == ["f1", "f2", "f10"]
