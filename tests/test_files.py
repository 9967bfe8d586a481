"""Files as people have them."""

import json
import shutil
import struct
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import finish, refusal, start
from PIL import Image
from tiny_data import probe, save, scene, write_video

import data
from configurator import UserError

PHOTO = scene()[:37, :45]
GREY = PHOTO[..., 1]


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


FORMS = {
    "EXIF.png": (np.rot90(PHOTO), sideways(), PHOTO),
    "EXIF.tiff": (np.rot90(PHOTO), sideways(), PHOTO),
    "rgba.png": (np.dstack([PHOTO, np.full_like(GREY, 255)]), {}, PHOTO),
    "16 bit.png": (GREY.astype(np.uint16) * 257, {}, np.dstack([GREY] * 3)),
    "float.tif": (GREY.astype(np.float32) / 255, {}, np.dstack([GREY] * 3)),
    "cmyk.tif": (Image.fromarray(PHOTO).convert("CMYK"), {}, PHOTO),
    "été [1].v2.WEBP": (PHOTO, {"lossless": True}, PHOTO),
}


def outputs(folder):
    return [path.read_bytes() for path in sorted(Path(folder).rglob("*.png"))]


@pytest.mark.parametrize("name", FORMS)
def test_an_ordinary_file_gives_the_same_result_as_a_clean_one(script, name):
    stored, options, clean = FORMS[name]
    for i in range(2):
        save(f"odd/{i} {name}", stored, **options)
        save(f"clean/{i}.png", clean)
    Path("odd/._resource.png").write_bytes(b"\0\5\x16\7")
    mask = [f"--mask={save('mask.png', GREY)}"] if script.task == "harmonizer" else []
    script.predict("odd", "--output=from odd", *mask)
    script.predict("clean", "--output=from clean", *mask)
    assert outputs("from odd") == outputs("from clean") != []


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (3, 200), (131, 5)])
def test_tiny_and_odd_sizes(script, size):
    for i in range(2):
        save(f"in/{i}.png", data.resize(scene(0, 48, i), *size))
    script.predict("in")
    pictures = [Image.open(path).size[::-1] for path in Path("result").rglob("*.png")]
    assert pictures and (script.task == "shape" or set(pictures) == {size})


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


def test_ten_times_the_data_costs_only_its_listing(script, monkeypatch):
    def peak_and_files(folder):
        tracemalloc.start()
        assert script.module.load_data(script.module.Config(data=str(folder)))[1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, len(list(Path(folder).rglob("*.*")))])

    shutil.copytree(script.data, "large")
    for path in [*Path("large").glob("train/*"), *Path("large").glob("*s/*.png")]:
        for i in range(10):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, path.with_stem(f"{path.stem}x{i}"))
    monkeypatch.setattr(data, "open_image", lambda path: pytest.fail(f"{path} was opened"))
    small = peak_and_files(script.data)
    more_bytes, more_files = peak_and_files("large") - small
    assert more_files >= 60 and more_bytes / more_files < 2500  # a decoded tiny image has 3,072 bytes or more


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(data, "cached_bytes", 0)
    monkeypatch.setattr(data, "CACHE_BYTES", 3000)
    make = data.cached(lambda i: np.zeros(1000, np.uint8))
    assert [make(i) is make(i) for i in range(5)] == [True, True, True, False, False]


def test_an_oversized_image_is_refused_from_its_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 40000, 40000, 8, 2, 0, 0, 0)
    small = save("huge.png", PHOTO).read_bytes()
    Path("huge.png").write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    code = (
        "import data, resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2); data.read_image('huge.png')"
    )
    _, err = finish(start([sys.executable, "-c", code]), ok=False)
    assert "huge.png" in err.splitlines()[-1] and "40000x40000 is over the limit" in err.splitlines()[-1]


def test_masks_in_every_mode():
    inside = np.median(GREY) < GREY
    palette = Image.fromarray(inside.astype(np.uint8) * 2)
    palette.putpalette([0, 0, 0, 0, 128, 0, 128, 0, 0])
    full = inside.astype(np.uint8) * 255
    forms = [inside, inside.astype(np.uint8), np.dstack([full] * 3), np.dstack([PHOTO, full]), np.dstack([GREY, full])]
    forms += [
        palette,
        Image.fromarray(full).convert("P"),
        inside.astype(np.uint16) * 65535,
        np.dstack([full] * 3 + [full | 255]),
    ]
    forms += [np.dstack([full, 0 * full, 0 * full]), (inside * (1 + GREY % 2)).astype(np.uint8)]
    for i, form in enumerate(forms):
        assert np.array_equal(data.read_mask(save(f"{i}.png", form)), full), i
    assert np.array_equal(data.read_mask(save("soft.png", GREY)), GREY)
    assert np.array_equal(data.read_ids(save("palette.png", palette)), 2 * inside)
    assert data.read_ids(save("wide.png", inside.astype(np.uint16) * 26001)).max() == 26001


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


@pytest.mark.parametrize("colorspace", [None, 1])
def test_a_video_keeps_its_colours_audio_and_rate(colorspace):
    colour = np.full((35, 47, 3), (200, 40, 90), np.uint8)
    source = write_video("in.mp4", [colour] * 12, 25, audio=True, colorspace=colorspace)
    data.write_video(Path("out.mp4"), data.read_video(source), data.video_rate(source), like=source)
    frames, rate, seconds, sound = probe("out.mp4")
    assert (len(frames), rate, seconds) == (12, 25, pytest.approx(0.48)) and sound == probe(source)[3] != b""
    assert np.abs(frames[5].astype(int) - colour).max() <= 3


def test_a_rotated_video_is_read_as_players_show_it():
    import cv2

    source = write_video("in.mp4", [PHOTO] * 3, rotation=90)
    shown = cv2.VideoCapture(str(source)).read()[1][..., ::-1]
    assert shown.shape == (45, 37, 3) and np.abs(next(data.read_video(source))[1].astype(int) - shown).mean() < 3


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv"])
def test_a_torn_video_is_an_error_and_leaves_no_output(name):
    source = write_video(name, [scene(i, 64) for i in range(30)])
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=name):
        data.write_video(Path("out/a.mp4"), data.read_video(source), data.video_rate(source), like=source)
    assert not list(Path("out").glob("*"))
