"""Reading, writing and resizing pictures. An image is uint8 RGB [H, W, 3]."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from toolbox.files import TIFF_SUFFIXES, UNREAD_ADVICE, UNREAD_SUFFIXES, BadFile, replacing
from toolbox.messages import warn_of_kind

if TYPE_CHECKING:  # at run time, these are imported only when needed
    from PIL import Image, ImageFile
    from tifffile import TiffFile

MAX_PIXELS = 120_000_000

LABELS_BELOW = 16  # a mask whose values all lie below this holds labels, such as 0/1/2
OUTLIER_SHARE = 1e-4  # of a deep image's pixels, at most this many at each end may be taken for hot or dead ones
SATURATED = 65535  # this value, and any up to the next, may mark a pixel that holds no measurement
NO_DATA = -9999
LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # how bright red, green and blue look
TIFF_INVERTED = 0  # values of a TIFF's PhotometricInterpretation
TIFF_GREY = 1
TIFF_RGB = 2
TIFF_DECODED = (1, 8, 32946)  # no compression and deflate; for LZW or JPEG, tifffile needs the imagecodecs package

Levels = tuple[tuple[float, float], ...]  # the values that become 0 and 255: one pair for all channels, or one each


class Planes(NamedTuple):
    """An image file's content, upright, with its values as stored."""

    pixels: np.ndarray  # [H, W, channels], of any type
    is_colour: bool  # the channels are red, green and blue; otherwise grey, or an instrument's
    alpha: np.ndarray | None = None  # [H, W], of any type
    indices: np.ndarray | None = None  # [H, W], where the pixels come from a palette
    profile: bytes | None = None  # ICC


@contextlib.contextmanager
def reading_image(path: Path) -> Iterator[None]:
    """Turns whatever a decoder raises, and they raise many kinds, into a BadFile."""
    warnings.filterwarnings("ignore", module="PIL")  # these two complain of odd metadata, which is harmless
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        if Path(path).suffix.lower() in UNREAD_SUFFIXES:
            reason = UNREAD_ADVICE
        raise BadFile(f"{path}: cannot be read as an image ({reason})") from error


def check_pixel_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


@contextlib.contextmanager
def open_header(path: Path) -> Iterator[ImageFile.ImageFile]:
    """The image, with no pixel decoded yet."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # we have our own limit
    with reading_image(path), Image.open(path) as image:
        check_pixel_limit(image.width, image.height)
        image.filename = ""  # or Pillow maps the file into memory, which scrambles a TIFF that is stored sideways
        yield image


def decode_upright(image: Image.Image) -> Image.Image:
    from PIL import ImageOps

    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def raw_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for how an undecoded image's pixels are stored, such as "RGB;16B"."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def is_deep_colour(header: ImageFile.ImageFile) -> bool:
    return raw_mode(header).startswith(("RGB;16", "RGBA;16"))


def read_low_bytes(path: Path) -> np.ndarray:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the opposite byte order, it gives the low ones."""
    with open_header(path) as image:
        mode = raw_mode(image)
        swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
        for i, tile in enumerate(image.tile):
            arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            image.tile[i] = tile._replace(args=arguments)
        return np.asarray(decode_upright(image))[..., :3]


def read_with_pillow(path: Path) -> Planes:
    with open_header(path) as header:
        if header.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(header, "is_animated", False):
            raise BadFile(f"{path}: is an animation of {getattr(header, 'n_frames', 0)} frames, not one picture")
        has_low_bytes = header.format in ("PNG", "TIFF") and is_deep_colour(header)
        image = decode_upright(header)
        alpha = np.array(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
        indices = np.array(image) if image.mode == "P" else None
        image.info.pop("transparency", None)  # or Pillow warns that RGB cannot hold it
        is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
        if is_grey:
            pixels = np.atleast_3d(np.array(image))[..., :1]
        else:
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if has_low_bytes:
        pixels = pixels.astype(np.uint16) * 256 + read_low_bytes(path)
    return Planes(pixels, not is_grey, alpha, indices, image.info.get("icc_profile"))


def check_one_picture(path: Path, tiff: TiffFile) -> None:
    """Refuse a stack in depth or time. Channels are part of one picture, and smaller pages are its previews."""
    first = tiff.series[0]
    check_pixel_limit(first.keyframe.imagewidth, first.keyframe.imagelength)
    per_series = math.prod(size for axis, size in zip(first.axes, first.shape) if axis not in "YXCS")
    pages = per_series * sum(series.shape == first.shape for series in tiff.series)
    if pages > 1:
        raise BadFile(
            f"{path}: is a stack of {pages} pages, not one picture; save them apart, or mark them as channels"
        )
    if len(tiff.series) > 1:
        warn_of_kind(path, "holds further pictures of other sizes; only the first is read")


def mirrored(image: np.ndarray, transpose: bool, flip_x: bool, flip_y: bool) -> np.ndarray:
    """Any of the eight ways to turn and flip an image. The transposition comes first."""
    if transpose:
        image = image.swapaxes(0, 1)
    if flip_x:
        image = image[:, ::-1]
    if flip_y:
        image = image[::-1]
    return np.ascontiguousarray(image)


def read_tiff(path: Path) -> Planes:
    """Instruments' pixel types and channels through tifffile; photos and LZW or JPEG compression through Pillow."""
    import tifffile

    with reading_image(path), tifffile.TiffFile(path) as tiff:
        check_one_picture(path, tiff)
        series = tiff.series[0]
        page = series.keyframe
        if page.photometric == TIFF_INVERTED and page.bitspersample > 8:
            warn_of_kind(path, "is marked to be shown as a negative, and is read with its values as stored")
        is_colour = page.photometric == TIFF_RGB
        is_scientific = page.photometric == TIFF_GREY or (is_colour and page.dtype != np.uint8)
        is_decoded = page.compression in TIFF_DECODED and page.predictor <= 2 and page.bitspersample % 8 == 0
        if "C" not in series.axes and not (is_scientific and is_decoded):
            return read_with_pillow(path)
        if series.size > 4 * MAX_PIXELS:
            raise ValueError(f"its channels together are over the limit of {4 * MAX_PIXELS // 10**6} million values")
        pixels = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)  # [H, W, channels]
        turn = page.tags.valueof("Orientation", 1)
        pixels = mirrored(pixels, transpose=turn >= 5, flip_x=turn in (2, 3, 6, 7), flip_y=turn in (3, 4, 7, 8))
        profile = page.tags.valueof("InterColorProfile")
        if page.extrasamples in ((1,), (2,)):  # the last sample is marked as alpha
            return Planes(pixels[..., :-1], is_colour, alpha=pixels[..., -1], profile=profile)
        return Planes(pixels, is_colour, profile=profile)


def looks_like_alpha(plane: np.ndarray) -> bool:
    """Whether most of what it shows at all is fully shown."""
    return bool(2 * np.count_nonzero(plane == plane.max()) >= np.count_nonzero(plane))


def is_tiff(path: Path) -> bool:
    if Path(path).suffix.lower() not in TIFF_SUFFIXES:
        return False
    with reading_image(path), open(path, "rb") as file:
        return file.read(2) in (b"II", b"MM")  # and not another format under this suffix


def read_planes(path: Path) -> Planes:
    return read_tiff(path) if is_tiff(path) else read_with_pillow(path)


def read_channels(path: Path) -> Planes:
    """As `read_planes`, with what a TIFF calls alpha as one more channel, unless it looks like alpha.

    Writers mark the last of two or four channels as alpha, whatever it holds.
    """
    planes = read_planes(path)
    if planes.alpha is None or not is_tiff(path) or looks_like_alpha(planes.alpha):
        return planes
    if planes.is_colour:
        warn_of_kind(path, "the last of its 4 channels is taken for alpha, which no network sees")
        return planes
    return Planes(np.dstack([planes.pixels, planes.alpha]), is_colour=False)


def range_in_use(values: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest value, but for a few that lie far from all others."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 0.0
    measured = values[(values != SATURATED) & (values > NO_DATA)]  # however many of these there are
    measured = measured if measured.size else values
    low, high = np.quantile(measured, [OUTLIER_SHARE, 1 - OUTLIER_SHARE], method="nearest").astype(float)
    span = high - low
    if span > 0:
        values = values[(values >= low - span) & (values <= high + span)]
    return float(values.min()), float(values.max())


def ranges_in_use(planes: Planes) -> np.ndarray:
    """[1 or channels, 2]. Colours share one range, which keeps their balance; an instrument's channels do not."""
    groups = [planes.pixels] if planes.is_colour else np.moveaxis(planes.pixels, 2, 0)
    return np.array([range_in_use(values) for values in groups])


def whites_of(dtype: np.dtype) -> tuple[int, ...]:
    """The values that customarily stand for white in a deep image."""
    return (1, 255, 65535) if dtype.kind == "f" else (65535,)


def choose_levels(ranges: np.ndarray, dtype: np.dtype) -> Levels:
    """The type's full range where the picture makes fair use of it, as a photo does; otherwise the range in use."""
    levels = []
    for low, high in ranges.tolist():
        white = next((white for white in whites_of(dtype) if high <= white), 65535)
        is_fair_use = low >= 0 and white / 4 < high <= white and high - low > white / 8
        levels.append((0, white) if is_fair_use or low == high else (low, high))
    return tuple(levels)


def is_deep(path: Path) -> bool:
    """From its header, whether a file has more than 8 bits a channel."""
    if is_tiff(path):
        import tifffile

        with reading_image(path), tifffile.TiffFile(path) as tiff:
            return tiff.series[0].dtype not in (np.uint8, bool)
    with open_header(path) as header:
        return header.mode.startswith(("I", "F")) or (header.format == "PNG" and is_deep_colour(header))


def levels_of(paths: Iterable[Path]) -> Levels | None:
    """One scale for deep images that belong together, such as a clip's frames. None if the first has 8 bits."""
    paths = list(paths)
    if not paths or not is_deep(paths[0]):
        return None
    ranges: list[np.ndarray] = []
    for path in paths:
        planes = read_channels(path)
        if planes.pixels.dtype in (np.uint8, bool):
            continue
        dtype = planes.pixels.dtype
        ranges.append(ranges_in_use(planes))
        if len(ranges[-1]) != len(ranges[0]):
            raise BadFile(f"{path} and {paths[0]} have different numbers of channels")
    if not ranges:
        return None
    lows = np.min(ranges, axis=0)[:, 0]
    highs = np.max(ranges, axis=0)[:, 1]
    return choose_levels(np.stack([lows, highs], axis=1), dtype)


def to_8_bits(path: Path, planes: Planes, levels: Levels | None) -> np.ndarray:
    pixels = planes.pixels
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return hard_mask(pixels)
    levels = levels or choose_levels(ranges_in_use(planes), pixels.dtype)
    if all(low == 0 and high in whites_of(pixels.dtype) for low, high in levels):
        warn_of_kind(path, f"{pixels.dtype.name} values are rounded to 8 bits")
    else:
        warn_of_kind(path, f"{pixels.dtype.name} values are stretched to 8 bits from the range in use")
    low, high = np.array(levels, float).T  # [1 or channels] each
    scaled = np.nan_to_num((pixels - low) * (255 / (high - low)), copy=False)
    return scaled.clip(0, 255).round().astype(np.uint8)


def channels_as_rgb(path: Path, channels: np.ndarray) -> np.ndarray:
    """One channel as grey; two or three as red, green and blue. One that is flat shows nothing and does not count."""
    count = channels.shape[2]
    if count == 1:
        return channels.repeat(3, axis=2)
    used = np.flatnonzero(np.ptp(channels, axis=(0, 1)))
    if len(used) <= 1:
        only = used[0] if len(used) else 0
        warn_of_kind(path, f"of its {count} channels, number {only + 1} is read as grey; the rest are flat")
        return channels[..., [only] * 3].copy()
    if count > 3:
        raise BadFile(f"{path}: has {count} channels, and at most 3 can be used; save those that matter")
    warn_of_kind(path, f"its {count} channels are read as {'red and green' if count == 2 else 'red, green and blue'}")
    return np.pad(channels, ((0, 0), (0, 0), (0, 3 - count)))


def read_image(path: Path, levels: Levels | None = None) -> np.ndarray:
    """uint8 RGB [H, W, 3]. A deep image is scaled by `levels` (see `levels_of`), or else by its own values."""
    planes = read_channels(path)
    pixels = to_8_bits(path, planes, levels)
    if planes.is_colour and pixels.shape[2] == 3:
        return np.ascontiguousarray(pixels)
    return channels_as_rgb(path, pixels)


def white_of(values: np.ndarray) -> int:
    """The value that stands for fully on in a mask or an alpha plane."""
    top = values.max()
    if top <= 1 and values.dtype.kind == "f":
        return 1
    return 255 if top <= 255 else 65535


def soft_mask(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    return (values * np.float32(255 / white_of(values))).clip(0, 255).round().astype(np.uint8)


def hard_mask(inside: np.ndarray) -> np.ndarray:
    return inside.astype(np.uint8) * np.uint8(255)


def alpha_of(planes: Planes) -> np.ndarray | None:
    if planes.alpha is None:
        return None
    alpha = soft_mask(planes.alpha)
    return alpha if alpha.min() < 255 else None


def read_alpha(path: Path) -> np.ndarray | None:
    """uint8 [H, W], or None if the picture is opaque."""
    return alpha_of(read_channels(path))


def mask_values(planes: Planes) -> np.ndarray:
    """[H, W], higher on the foreground: alpha if it varies, else a palette's labels, else the brightest channel."""
    if planes.alpha is not None and planes.alpha.min() < planes.alpha.max():
        return planes.alpha
    channels = list(np.moveaxis(planes.pixels, 2, 0))
    brightest = functools.reduce(np.maximum, channels)  # many times faster than max(axis=2)
    is_coloured = any((channel != brightest).any() for channel in channels)
    if planes.indices is not None and (is_coloured or brightest.max() < 128):  # a palette of labels, not of greys
        background = planes.indices.min() if planes.indices.min() < planes.indices.max() else 0
        return hard_mask(planes.indices > background)
    if is_coloured and planes.is_colour and brightest.min() == brightest.max():  # such as green on red
        luma = planes.pixels[..., :3] @ LUMA_WEIGHTS
        return luma if luma.min() < luma.max() else brightest
    return np.nan_to_num(brightest) if brightest.dtype.kind == "f" else brightest


def as_mask(path: Path, values: np.ndarray) -> np.ndarray:
    """Two values, or a few labels, make a hard mask; anything else is soft. `path` is where they come from."""
    low = values.min()
    top = values.max()
    is_top = values == top
    if low < top and (is_top | (values == low)).all():
        return hard_mask(is_top)
    white = white_of(values)
    if white > 1 and top < white / 2 and (top < LABELS_BELOW or len(np.unique(values)) <= LABELS_BELOW):
        return hard_mask(values > 0)
    if 0 < top < 0.9 * white:
        warn_of_kind(path, "is read as a soft mask that is nowhere at full strength; a hard mask has two values")
    return soft_mask(values)


def read_mask(path: Path) -> np.ndarray:
    """uint8 [H, W], 255 on the foreground."""
    return as_mask(path, mask_values(read_planes(path)))


def read_ids(path: Path) -> np.ndarray:
    """int32 [H, W]: grey values or palette indices as stored, or R + 256 G + 65536 B."""
    planes = read_planes(path)
    if planes.indices is not None:
        return planes.indices.astype(np.int32)
    with np.errstate(invalid="ignore"):
        ids = planes.pixels.astype(np.int32)
    if planes.pixels.itemsize > 1 and (ids != planes.pixels).any():
        raise BadFile(f"{path}: labels must be whole numbers below 2**31, and its {planes.pixels.dtype} values are not")
    if planes.is_colour and planes.pixels.dtype == np.uint8:
        return ids[..., 0] + 256 * ids[..., 1] + 65536 * ids[..., 2]
    if ids.shape[2] > 1 and (ids != ids[..., :1]).any():
        raise BadFile(f"{path}: has {ids.shape[2]} channels of {planes.pixels.dtype}, and labels need one")
    return ids[..., 0]


def check_sizes(first: np.ndarray, first_name: object, second: np.ndarray, second_name: object) -> None:
    height, width = first.shape[:2]
    other_height, other_width = second.shape[:2]
    if (height, width) != (other_height, other_width):
        raise BadFile(f"{first_name} is {width}x{height} but {second_name} is {other_width}x{other_height}")


def write_image(path: Path, image: np.ndarray, like: Path | None = None, alpha: bool = True) -> None:
    """`like` is the picture that `image` was made from. It gives its colour profile and, to an RGB image, its alpha."""
    from PIL import Image

    profile = None
    if like:
        source = read_channels(like)
        profile = source.profile
        if profile and profile[16:20] != b"RGB ":  # the colour space in an ICC header
            warn_of_kind(like, "its grey or CMYK colour profile is dropped, as the output is RGB")
            profile = None
        opacity = alpha_of(source)
        if opacity is not None and image.shape[2:] != (4,):
            if alpha and opacity.shape == image.shape[:2] and path.suffix.lower() not in (".jpg", ".jpeg"):
                image = np.dstack([image, opacity])
            else:
                warn_of_kind(like, "its transparency is dropped")
    with replacing(path) as partial:
        # compress_level is for PNG, quality for JPEG
        Image.fromarray(image).save(partial, compress_level=1, quality=92, icc_profile=profile)


def resize(image: np.ndarray, height: int, width: int, box: tuple | None = None, nearest: bool = False) -> np.ndarray:
    """Antialiased bilinear, or nearest for labels. `box` is the (left, top, right, bottom) to take."""
    from PIL import Image

    if box is None and image.shape[:2] == (height, width):
        return image
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(image).resize((width, height), method, box))


def cover(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resized to just cover height x width, and cropped to it about the centre."""
    own_height, own_width = image.shape[:2]
    scale = min(own_height / height, own_width / width)
    top = max(own_height - scale * height, 0) / 2
    left = max(own_width - scale * width, 0) / 2
    return resize(image, height, width, (left, top, own_width - left, own_height - top))


def shrunk(image: np.ndarray, times: int) -> np.ndarray:
    from PIL import Image

    return np.array(Image.fromarray(image).reduce(times)) if times > 1 else image


def picture_row(pictures: Sequence[np.ndarray], height: int = 160) -> np.ndarray:
    """The pictures side by side at one height. A panorama is squeezed to four times that."""
    resized = []
    for picture in pictures:
        width = height * picture.shape[1] // picture.shape[0]
        resized.append(resize(picture, height, np.clip(width, 1, 4 * height)))
    return np.hstack(resized)


def stack_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The rows one below another, each with a black line under it and black to its right."""
    widest = max(row.shape[1] for row in rows)
    padded = [np.pad(row, ((0, 2), (0, widest - row.shape[1]), (0, 0))) for row in rows]
    return np.vstack(padded)
