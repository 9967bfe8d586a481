"""Images and masks as people have them."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import finish, start
from PIL import ExifTags, Image, ImageCms
from tiny_data import save, scene

from toolbox.formats.files import BadFile
from toolbox.formats.images import read_alpha, read_ids, read_image, read_mask, resize, write_image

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


def mask_flag(script, mask=GREY):
    return [f"--mask={save('mask.png', mask)}"] if script.task == "harmonizer" else []


@pytest.mark.parametrize("name", FORMS)
def test_an_ordinary_file_is_read_as_a_clean_one(name):
    stored, options, clean = FORMS[name]
    assert np.array_equal(read_image(save(name, stored, **options)), clean)


def test_ordinary_files_give_the_same_results_as_clean_ones(script):
    for i, (name, (stored, options, clean)) in enumerate(FORMS.items()):
        save(f"odd/{i} {name}", stored, **options)
        save(f"clean/{i}.png", clean)
    Path("odd/._resource.png").write_bytes(b"\0\5\x16\7")
    script.predict("odd", "--output=from odd", *mask_flag(script))
    script.predict("clean", "--output=from clean", *mask_flag(script))
    assert outputs("from odd") == outputs("from clean") != []


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (131, 5)])
def test_tiny_and_odd_sizes(script, size):
    for i in range(2):
        save(f"in/{i}.png", resize(scene(0, 48, i), *size))
    script.predict("in", *mask_flag(script, np.full(size, 255, np.uint8)))
    pictures = [Image.open(path).size[::-1] for path in Path("result").rglob("*.png")]
    assert pictures and (script.task == "shape" or set(pictures) == {size})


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
        assert np.array_equal(read_mask(save(f"{i}.png", form)), full), i
    assert np.array_equal(read_mask(save("soft.png", GREY)), GREY)
    assert np.array_equal(read_ids(save("palette.png", palette)), 2 * inside)
    assert read_ids(save("wide.png", inside.astype(np.uint16) * 26001)).max() == 26001


INSIDE = np.median(GREY) < GREY
TWO_VALUES = {
    "class 18": np.uint8([0, 18]),
    "1 and 2": np.uint8([1, 2]),
    "two greys": np.uint8([40, 200]),
    "16 bits": np.uint16([0, 300]),
    "dark red": np.uint8([[0, 0, 0], [128, 0, 0]]),
    "green": np.uint8([[0, 0, 0], [48, 112, 32]]),
    "green on red": np.uint8([[128, 0, 0], [0, 128, 0]]),
    "yellow on purple": np.uint8([[68, 1, 84], [253, 231, 37]]),
    "half alpha": np.uint8([[255, 0, 0, 0], [255, 0, 0, 128]]),
    "floats": np.float32([-1, 0.25]),
    "int64": np.int64([0, 70000]),
}


@pytest.mark.parametrize("kind", TWO_VALUES)
def test_any_two_values_make_a_hard_mask(kind):
    stored = TWO_VALUES[kind][INSIDE.astype(int)]
    tifffile.imwrite("mask.tif", stored)
    assert np.array_equal(read_mask(Path("mask.tif")), INSIDE * 255)
    if stored.itemsize <= 2:
        assert np.array_equal(read_mask(save("mask.png", stored)), INSIDE * 255)


def test_a_mask_in_colour_is_hard_or_refused():
    labels = np.zeros((64, 64), int)
    labels[16:48, 16:32] = 1
    labels[16:48, 32:48] = 2
    viridis = np.uint8([[68, 1, 84], [32, 144, 140], [253, 231, 36]])
    jet = np.uint8([[0, 0, 127], [124, 255, 121], [127, 0, 0]])
    magma = np.uint8([[0, 0, 3], [182, 54, 121], [251, 252, 191]])
    for colours in (viridis, jet, magma):
        assert np.array_equal(read_mask(save("a.png", colours[labels])), 255 * (labels > 0))
    assert np.array_equal(read_mask(save("a.jpg", magma[labels])), 255 * (labels > 0))
    for colours in (viridis, jet):
        with pytest.raises(BadFile, match="a.jpg: a mask in colour"):
            read_mask(save("a.jpg", colours[labels]))


@pytest.mark.parametrize("colours", [[(255, 255, 255), (103, 0, 13)], [(59, 76, 192), (180, 4, 38)]])
def test_paint_on_white_and_a_diverging_colour_map_are_not_read_inside_out(colours):
    with pytest.raises(BadFile, match="any of its colours may be the background"):
        read_mask(save("a.png", np.uint8(colours)[INSIDE.astype(int)]))


def test_labels_are_hard():
    for labels in (np.uint8([18, 40]), np.uint16([300, 301])):
        assert np.array_equal(read_mask(save("labels.png", INSIDE * labels[GREY % 2])), INSIDE * 255)
    assert np.array_equal(read_mask(save("empty.png", 0 * GREY)), 0 * GREY)
    assert (read_mask(save("full.png", GREY | 255)) == 255).all()


def test_a_shape_in_one_grey_is_fully_on_and_a_faint_gradient_stays_faint():
    y, x = np.indices((64, 64))
    disc = (20 - np.hypot(y - 31.7, x - 32.4)).clip(0, 1)  # with a smooth edge
    tint = np.uint8([255, 0, 0, 128] * np.dstack([disc * 0 + 1] * 3 + [disc]))
    for name, stored in (("a.png", np.uint8(76 * disc)), ("a.jpg", np.uint8(128 * disc)), ("tint.png", tint)):
        assert np.abs(read_mask(save(name, stored)) - 255 * disc).mean() < 3
    assert np.array_equal(read_mask(save("faint.png", np.uint16(2 * x * 257))), 2 * x)
    assert read_mask(save("12 bits.png", np.uint16(x * 65))) == pytest.approx(x * 255 / 63, abs=1)


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("name", ["in.png", "in.tif", "in.webp"])
def test_alpha_and_profile_reach_the_output_upright(name):
    source = save(name, np.rot90(np.dstack([PHOTO, GREY | 4])), icc_profile=PROFILE, lossless=True, **sideways())
    write_image(Path("out.png"), np.dstack([255 - read_image(source), read_alpha(source)]), like=source)
    with Image.open("out.png") as result:
        assert np.array_equal(result, np.dstack([255 - PHOTO, GREY | 4]))
        assert result.info["icc_profile"] == PROFILE


def test_an_opaque_photo_gives_its_profile_and_no_alpha():
    source = save("in.jpg", PHOTO, icc_profile=PROFILE)
    write_image(Path("out.png"), PHOTO, like=source)
    with Image.open("out.png") as result:
        assert (result.mode, result.info["icc_profile"]) == ("RGB", PROFILE)


def test_a_grey_profile_is_not_given_to_an_rgb_output():
    source = save("in.png", GREY, icc_profile=PROFILE[:16] + b"GRAY" + PROFILE[20:])
    write_image(Path("out.png"), PHOTO, like=source)
    with Image.open("out.png") as result:
        assert "icc_profile" not in result.info


def test_cmyk_is_shown_as_its_profile_says():
    # The smallest printer profile: a table in which cyan ink alone prints a neutral grey, of lightness 50.
    lab = np.full((2, 2, 2, 2, 3), (0, 128, 128), np.uint8)
    lab[:, 0, 0, 0, 0] = 255, 128
    curve = bytes(range(256))
    matrix = (65536 * np.eye(3)).astype(">i4").tobytes()
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * curve + lab.tobytes() + 3 * curve
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + PROFILE[24:128]
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    source = save("in.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), icc_profile=profile)
    assert read_image(source) == pytest.approx(119, abs=2)  # lightness 50 in sRGB


@pytest.mark.parametrize("name", ["out.png", "out.jpg"])
def test_an_output_carries_no_location(name):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: b"Paris"}
    source = save("in.jpg", PHOTO, exif=exif, xmp=b"<City>Paris</City>")
    write_image(Path(name), read_image(source), like=source)
    assert source.read_bytes().count(b"Paris") == 2 and b"Paris" not in Path(name).read_bytes()


def test_erased_colours_are_read_as_black_and_all_others_as_stored():
    alpha = np.where(INSIDE, GREY | 64, GREY % 3).astype(np.uint8)
    shown = PHOTO * INSIDE[..., None]
    for name in ("a.png", "a.tif", "a.webp"):
        assert np.array_equal(read_image(save(name, np.dstack([PHOTO, alpha]), lossless=True, exact=True)), shown)
    for name in ("grey.png", "grey.tif"):
        assert np.array_equal(read_image(save(name, np.dstack([GREY, alpha])))[..., 0], shown[..., 1])
    palette = Image.fromarray(INSIDE.astype(np.uint8))
    palette.putpalette([9, 99, 199, 255, 255, 255])
    assert np.array_equal(read_image(save("a.gif", palette, transparency=0))[..., 2], 255 * INSIDE)


def test_no_output_depends_on_erased_colours(script):
    alpha = np.pad(np.full((37, 30), 255, np.uint8), ((0, 0), (15, 0)))
    for name, hidden in (("white", 255), ("photo", PHOTO)):
        for i in range(2):
            save(f"{name}/{i}.png", np.dstack([np.where(alpha[..., None], PHOTO, hidden).astype(np.uint8), alpha]))
        script.predict(name, f"--output=from {name}", *mask_flag(script))
    assert outputs("from white") == outputs("from photo") != []
