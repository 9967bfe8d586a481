"""Images from instruments: more than 8 bits, several channels, many pages."""

import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from tiny_data import forget_notices, save, scene

from toolbox.formats.files import BadFile
from toolbox.formats.images import levels_of, read_alpha, read_ids, read_image, read_mask

PHOTO = scene(1, 128)[:120]
GREY = cv2.normalize(PHOTO[..., 1], None, 0, 255, cv2.NORM_MINMAX)
COUNTS = GREY.astype(np.uint16)
OTHER = GREY[::-1]


@pytest.fixture(autouse=True)
def fresh_notices():
    forget_notices()


def tiff(name, array, **options):
    tifffile.imwrite(name, array, **options)
    return Path(name)


def as_rgb(grey):
    return np.dstack([grey] * 3)


SLIVERS = {
    "12 bits": COUNTS * 16,
    "14 bits": COUNTS * 64,
    "low counts": COUNTS,
    "offset": 32768 + COUNTS * 16,
    "signed": COUNTS.astype(np.int16) * 8 - 1000,
    "32 bits": COUNTS.astype(np.uint32) * 100_000,
    "float counts": COUNTS.astype(np.float32) * 16 + 100,
    "tiny floats": COUNTS * 1e-6,
    "negative floats": (COUNTS / 255 - 0.5).astype(np.float32),
}


@pytest.mark.parametrize("kind", SLIVERS)
@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "byteorder": ">"}])
def test_a_sliver_of_the_range_is_stretched_and_that_is_said_once(kind, options, capsys):
    for name in ("a.tif", "b.tif"):
        assert np.array_equal(read_image(tiff(name, SLIVERS[kind], **options)), as_rgb(GREY))
    (notice,) = capsys.readouterr().err.splitlines()
    assert "a.tif" in notice and "scaled to 8 bits" in notice


@pytest.mark.parametrize("name", ["a.png", "lzw.tif", "a.pgm"])
def test_twelve_bits_in_other_formats(name):
    cv2.imwrite(name, COUNTS * 16)  # its TIFFs are LZW
    assert np.array_equal(read_image(Path(name)), as_rgb(GREY))


@pytest.mark.parametrize("name", ["a.png", "lzw.tif", "plain.tif"])
def test_deep_colour_keeps_its_balance(name):
    colour = np.dstack([COUNTS, COUNTS // 2, COUNTS // 4])
    cv2.imwrite(name, colour[..., ::-1] * 13, [cv2.IMWRITE_TIFF_COMPRESSION, 1] if name == "plain.tif" else [])
    assert np.array_equal(read_image(Path(name)), colour)


def test_a_dark_frame_of_a_16_bit_clip_stays_dark():
    paths = [Path("0.png"), Path("1.png")]
    for path, fade in zip(paths, (16, 1)):
        cv2.imwrite(str(path), PHOTO[..., ::-1] // fade * np.uint16(257))
    assert np.array_equal(read_image(paths[0], levels_of(paths)), PHOTO // 16)


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint16, 257), (np.float32, 1), (np.float64, 1 / 255)])
def test_a_full_range_picture_is_not_stretched(dtype, unit):
    hazy = 60 + PHOTO // 2
    assert np.array_equal(read_image(tiff("a.tif", hazy.astype(dtype) * unit, photometric="rgb")), hazy)


def test_hot_pixels_and_missing_values_do_not_set_the_range():
    counts = COUNTS * 16.0
    counts[5, 5] = 65535
    counts[6, 6] = np.nan
    counts[7, 7] = -np.inf
    expected = GREY.copy()
    expected[[5, 6, 7], [5, 6, 7]] = 255, 0, 0
    assert np.array_equal(read_image(tiff("a.tif", counts)), as_rgb(expected))


def test_debris_burns_out_and_a_lone_object_does_not():
    y, x = np.indices((256, 256))
    discs = np.hypot(y % 64 - 16, x % 64 - 16) < 7
    field = np.uint16(100 + 800 * discs)
    field[40:48, 40:48] = 30_000
    assert np.array_equal(read_image(tiff("dusty.tif", field))[..., 0], 255 * (field > 100))

    lone = discs & (y < 64) & (x < 64)
    counts = np.random.default_rng(0).normal(100 + 800 * lone, 3).astype(np.uint16)
    assert read_image(tiff("lone.tif", counts))[..., 0] == pytest.approx(255 * lone, abs=10)


@pytest.mark.parametrize("value", [0, 300, 65535])
def test_a_flat_image_is_read_as_stored(value):
    assert (read_image(tiff("a.tif", np.full((5, 6), value, np.uint16))) == round(value / 257)).all()


def test_frames_share_one_scale_and_so_do_not_flicker():
    quiet = 500 + np.minimum(COUNTS, 100) * 8
    flash = quiet.copy()
    flash[:10, :10] = 500 + 255 * 8
    paths = [tiff(f"{i}.tif", frame) for i, frame in enumerate([quiet, flash, quiet])]
    levels = levels_of(paths)
    for path in paths:
        assert np.array_equal(read_image(path, levels)[10:], as_rgb(np.minimum(GREY, 100))[10:])
    assert levels_of([*paths, CHANNEL_WRITERS["Fiji"]([quiet, flash])]) is None
    assert levels_of([*paths, tiff("float.tif", GREY / 255)]) is None
    assert levels_of([paths[0], tiff("counts.tif", flash.astype(np.float32))]) == levels
    assert levels_of([save("a.png", PHOTO)]) is None
    Path("torn.tif").write_bytes(b"II")
    assert levels_of([Path("torn.tif"), Path("a.png"), *paths]) == levels


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_picture_is_turned_as_its_8_bit_twin_is(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    deep = tiff("a.tif", COUNTS * 257, extratags=[(274, "H", 1, orientation)])
    for path in (deep, save("deep.png", COUNTS * 257, exif=exif)):
        assert np.array_equal(read_image(path), read_image(save("a.png", GREY, exif=exif)))


CHANNEL_WRITERS = {
    "Fiji": lambda channels: tiff("a.tif", np.stack(channels), imagej=True, metadata={"axes": "CYX"}),
    "OME": lambda channels: tiff("a.tif", np.stack(channels), ome=True, metadata={"axes": "CYX"}),
    "last": lambda channels: tiff("a.tif", np.dstack(channels), photometric="minisblack", planarconfig="contig"),
    "as alpha": lambda channels: tiff("a.tif", np.dstack(channels), photometric="minisblack", extrasamples=[2]),
}


@pytest.mark.parametrize("writer", CHANNEL_WRITERS)
def test_every_channel_is_used(writer):
    write = CHANNEL_WRITERS[writer]
    bright_and_faint = [COUNTS * 257, OTHER.astype(np.uint16) + 100]
    assert np.array_equal(read_image(write(bright_and_faint)), np.dstack([GREY, OTHER, 0 * GREY]))
    assert np.array_equal(read_image(write(bright_and_faint), channel=2), as_rgb(OTHER))
    with pytest.raises(BadFile, match="no --channel=3"):
        read_image(write(bright_and_faint), channel=3)


def test_a_real_alpha_in_a_tiff_is_no_channel():
    alpha = np.where(GREY > 100, 255, 0).astype(np.uint8)
    path = save("a.tif", np.dstack([GREY, alpha]))
    assert np.array_equal(read_image(path), as_rgb(GREY & alpha))
    assert np.array_equal(read_alpha(path), alpha)


def test_deep_grey_with_alpha_keeps_its_low_bytes():
    rows = np.dstack([COUNTS * 16, COUNTS | 65535]).astype(">u2")
    header = b"IHDR" + struct.pack(">IIBBBBB", *GREY.shape[::-1], 16, 4, 0, 0, 0)
    content = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (header, content, b"IEND")]
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert np.array_equal(read_image(Path("a.png")), as_rgb(GREY))
    assert np.array_equal(read_ids(Path("a.png")), COUNTS * 16)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_deep_colour_with_alpha(name):
    alpha = np.where(GREY > 100, 255, 0).astype(np.uint8)
    cv2.imwrite(name, np.dstack([PHOTO[..., ::-1], alpha]) * np.uint16(257))
    assert np.array_equal(read_image(Path(name)), PHOTO & alpha[..., None])
    assert np.array_equal(read_alpha(Path(name)), alpha)


def test_colours_that_are_stored_times_alpha_are_not_darkened():
    alpha = np.where(GREY > 200, 20000, 65535)[..., None]
    path = tiff("a.tif", np.uint16(np.dstack([PHOTO * alpha / 255, alpha])), photometric="rgb", extrasamples=[1])
    assert np.array_equal(read_image(path), PHOTO)


def test_too_many_channels_are_named():
    with pytest.raises(BadFile, match=r"a\.tif: has 5 channels"):
        read_image(CHANNEL_WRITERS["Fiji"]([GREY] * 5))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fourth_channel_that_is_marked_as_alpha_erases_nothing(dtype):
    path = tiff("a.tif", np.dstack([PHOTO, GREY]).astype(dtype), photometric="rgb")
    assert np.array_equal(read_image(path, channel=4), as_rgb(GREY))
    with pytest.raises(BadFile, match="has 4 channels"):
        read_image(path)
    empty_fourth = tiff("b.tif", np.dstack([GREY, OTHER, GREY, 0 * GREY]).astype(dtype), photometric="rgb")
    assert np.array_equal(read_image(empty_fourth, channel=2), as_rgb(OTHER))


def test_erased_values_do_not_set_the_range():
    shown = np.pad(COUNTS * 16, ((0, 40), (0, 0)))
    alpha = np.pad(np.full_like(COUNTS, 65535), ((0, 40), (0, 0)))
    stored = np.dstack([np.where(alpha, shown, 9000), alpha])
    path = tiff("a.tif", stored, photometric="minisblack", extrasamples=[2])
    for levels in (None, levels_of([path])):
        assert np.array_equal(read_image(path, levels), as_rgb(shown // 16))


@pytest.mark.parametrize("read", [read_image, read_mask, read_ids])
def test_a_stack_or_an_animation_is_not_cut_to_its_first_page(read):
    tiff("fiji.tif", np.stack([COUNTS] * 5), imagej=True, metadata={"axes": "ZYX"})
    for _ in range(5):
        tiff("appended.tif", COUNTS, append=True)
    pages = [Image.fromarray(np.roll(GREY, i, axis=0)) for i in range(5)]
    for name in ("pillow.tif", "a.gif", "a.png", "a.webp"):
        pages[0].save(name, save_all=True, append_images=pages[1:])
    for path in Path().iterdir():
        with pytest.raises(BadFile, match=f"{path}: is (a stack of 5 pages|an animation of 5 frames)"):
            read(path)


def test_a_preview_inside_a_photo_is_no_stack():
    for name, form in (("a.tif", "TIFF"), ("a.jpg", "MPO")):
        save(name, PHOTO, format=form, save_all=True, append_images=[Image.fromarray(PHOTO[::4, ::4])])
        assert read_image(Path(name)).shape == PHOTO.shape


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_label_ids_are_never_scaled(dtype):
    assert np.array_equal(read_ids(tiff("a.tif", (COUNTS * 3).astype(dtype))), COUNTS * 3)


def test_labels_that_are_no_ids_are_refused():
    for values in (GREY / 255, COUNTS.astype(np.int64) << 40):
        with pytest.raises(BadFile, match=f"whole numbers.*{values.dtype}"):
            read_ids(tiff("a.tif", values))
    with pytest.raises(BadFile, match="2 channels"):
        read_ids(CHANNEL_WRITERS["Fiji"]([GREY, OTHER]))
    with pytest.raises(BadFile, match="a mask needs one"):
        read_mask(Path("a.tif"))


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_torn_tiff_is_named_and_nothing_else_is_printed(share, capsys, caplog):
    whole = tiff("a.tif", COUNTS).read_bytes()
    Path("a.tif").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(BadFile, match=r"a\.tif: cannot be read"):
        read_image(Path("a.tif"))
    assert not capsys.readouterr().err and not caplog.records


@pytest.mark.parametrize(("dtype", "marker"), [(np.uint16, 65535), (np.int16, -32768), (np.float32, -9999)])
def test_many_saturated_or_missing_pixels_do_not_set_the_range(dtype, marker):
    counts = np.vstack([COUNTS * 16, COUNTS[:2]]).astype(dtype)
    counts[-2:] = marker
    assert np.array_equal(read_image(tiff("a.tif", counts))[:-2], as_rgb(GREY))


def lzw_tiff(name, array, **options):
    return tiff(name, array, compression="lzw", byteorder=array.dtype.byteorder.replace("|", "<"), **options)


@pytest.mark.parametrize("write", [tiff, lzw_tiff])
@pytest.mark.parametrize("stored", [GREY, COUNTS * 16])
def test_white_is_zero_is_a_picture_as_shown_and_labels_as_stored(write, stored):
    path = write("a.tif", stored, photometric="miniswhite")
    assert np.array_equal(read_image(path), as_rgb(255 - GREY))
    assert np.array_equal(read_ids(path), stored)
    inside = (GREY > 100) * np.uint8(255)
    assert np.array_equal(read_mask(write("mask.tif", inside, photometric="miniswhite")), inside)


def test_one_bit_tiffs_are_white_where_they_are_true():
    inside = GREY > 100
    for path in (
        tiff("a.tif", inside),
        tiff("b.tif", inside, metadata=None),
        save("fax.tif", inside, compression="group4", tiffinfo={262: 0}),
    ):
        assert np.array_equal(read_mask(path), 255 * inside)
        assert np.array_equal(read_image(path), as_rgb(255 * inside))


LZW_FORMS = {
    "grey": (GREY, {"photometric": "minisblack"}),
    "negative": (GREY, {"photometric": "miniswhite"}),
    "colour": (PHOTO, {"photometric": "rgb"}),
    "colour planes": (PHOTO.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
    "channels": (PHOTO, {"photometric": "minisblack", "planarconfig": "contig"}),
    "channel planes": (PHOTO.transpose(2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
}


@pytest.mark.parametrize("form", LZW_FORMS)
def test_lzw_is_read_as_the_uncompressed_file_is(form):
    values, options = LZW_FORMS[form]
    for dtype in ["u1", "i1", *(order + kind for order in "<>" for kind in ("u2", "i2", "u4", "i4", "f2", "f4", "f8"))]:
        top = 4e9 if "u4" in dtype else 4000
        stored = (values / 255 * top if "u" in dtype else values * 7.0 - 500).astype(int).astype(dtype)
        image = read_image(lzw_tiff("lzw.tif", stored, **options))
        assert np.array_equal(image, read_image(tiff("plain.tif", stored, **options))), dtype
