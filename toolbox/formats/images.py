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

from toolbox.formats.files import TIFF_SUFFIXES, UNREAD_ADVICE, UNREAD_SUFFIXES, BadFile, replacing
from toolbox.messages import warn_of_kind

if TYPE_CHECKING:  # at run time, it is imported only when needed
    from PIL import ImageFile

MAX_PIXELS = 120_000_000
ORIENTATION = 274  # the number of this tag, in EXIF and in TIFF
LABELS_BELOW = 16  # a mask whose values all lie below this holds labels, such as 0/1/2
SATURATED = 65535  # this value, and any up to the next, may mark a pixel that holds no measurement
NO_DATA = -9999

Levels = tuple[tuple[float, float], ...]  # the values that become 0 and 255: one pair for all channels, or one each


# ---- Decoding


class Planes(NamedTuple):
    """An image file's content, upright, with its values as stored."""

    pixels: np.ndarray  # [H, W, channels], of any type
    is_colour: bool  # the channels are red, green and blue; otherwise grey, or an instrument's
    alpha: np.ndarray | None = None  # [H, W], of any type
    indices: np.ndarray | None = None  # [H, W], where the pixels come from a palette
    profile: bytes | None = None  # ICC
    is_negative: bool = False  # 0 is shown as white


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


def mirrored(image: np.ndarray, transpose: bool, flip_x: bool, flip_y: bool) -> np.ndarray:
    """Any of the eight ways to turn and flip an image. The transposition comes first."""
    if transpose:
        image = image.swapaxes(0, 1)
    if flip_x:
        image = image[:, ::-1]
    if flip_y:
        image = image[::-1]
    return np.ascontiguousarray(image)


def turned(image: np.ndarray, orientation: int) -> np.ndarray:
    return mirrored(image, orientation >= 5, flip_x=orientation in (2, 3, 6, 7), flip_y=orientation in (3, 4, 7, 8))


def is_deep_colour(header: ImageFile.ImageFile) -> bool:
    """Whether it has 16 bits a colour, of which Pillow keeps the upper 8. Its tiles name a raw mode such as RGB;16B."""
    return any(mode in str(header.tile[:1]) for mode in ("RGB;16", "RGBA;16"))


def read_with_pillow(path: Path) -> Planes:
    from PIL import ImageOps

    with open_header(path) as image:
        if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
            raise BadFile(f"{path}: is an animation of {getattr(image, 'n_frames', 0)} frames, not one picture")
        loses_bits = is_deep_colour(image)
        orientation = image.getexif().get(ORIENTATION, 1)
        ImageOps.exif_transpose(image, in_place=True)
        alpha = np.array(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
        indices = np.array(image) if image.mode == "P" else None
        is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
        if is_grey:
            pixels = np.atleast_3d(np.array(image))[..., :1]
        else:
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
        if loses_bits:
            pixels = pixels * np.uint16(257)
        if loses_bits and np.ptp(range_in_use(pixels)) < 65535 / 4:  # it may be stretched, which needs the lower bits
            import av

            with open(path, "rb") as file, av.open(file) as container:
                frame = next(container.decode(video=0))
                pixels = turned(frame.to_ndarray(format="rgb48le", threads=1), orientation)
    return Planes(pixels, not is_grey, alpha, indices, image.info.get("icc_profile"))


def read_tiff(path: Path) -> Planes:
    """Through tifffile. Pillow is left the photos, and the encodings for which tifffile needs another package."""
    import tifffile

    with reading_image(path), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        check_pixel_limit(page.imagewidth, page.imagelength)
        pages = math.prod(size for axis, size in zip(series.axes, series.shape) if axis not in "YXCS")
        pages *= sum(other.shape == series.shape for other in tiff.series)  # smaller ones are previews
        if pages > 1:
            raise BadFile(f"{path}: is a stack of {pages} pages; save them apart, or mark them as channels")

        bits = page.bitspersample
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        is_negative = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and bits >= 8
        is_measured = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK or is_negative or (is_rgb and bits > 8)
        is_decoded = page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor <= 2 and bits % 8 == 0
        is_boolean = bits == 1 and tiff.is_shaped  # NumPy's, which Pillow would invert
        is_swapped = tiff.byteorder == ">" and series.dtype.kind in "if"  # by Pillow, if it is compressed
        pillow_errs = "C" in series.axes or (is_negative and bits > 8) or is_boolean or is_swapped
        if not pillow_errs and not (is_measured and is_decoded):
            return read_with_pillow(path)

        if series.size > 4 * MAX_PIXELS:
            raise ValueError(f"its channels together are over the limit of {4 * MAX_PIXELS // 10**6} million values")
        pixels = np.moveaxis(series.asarray(), [series.axes.index("Y"), series.axes.index("X")], [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)  # [H, W, channels]
        pixels = turned(pixels, page.tags.valueof(ORIENTATION, 1))
        planes = Planes(pixels, is_rgb and pixels.shape[2] == 3, profile=page.iccprofile, is_negative=is_negative)
        if page.extrasamples not in ((1,), (2,)):
            return planes

    # Writers mark the last of two or four channels as alpha, whatever it holds. Real alpha is mostly 0 or full.
    alpha = pixels[..., -1]
    if 2 * np.count_nonzero(alpha == alpha.max()) < np.count_nonzero(alpha):
        if not is_rgb:
            return planes
        warn_of_kind(path, "the last of its 4 channels is taken for alpha, which no network sees")
    return planes._replace(pixels=pixels[..., :-1], is_colour=is_rgb, alpha=alpha)


def is_tiff(path: Path) -> bool:
    if Path(path).suffix.lower() not in TIFF_SUFFIXES:
        return False
    with reading_image(path), open(path, "rb") as file:
        return file.read(2) in (b"II", b"MM")  # and not another format under this suffix


def read_planes(path: Path) -> Planes:
    return read_tiff(path) if is_tiff(path) else read_with_pillow(path)


read_channels = read_planes


# ---- From deep values to 8 bits


def blocks_of(plane: np.ndarray, side: int) -> np.ndarray:
    """[H / side, side, W / side, side]; a rest at the edges is filled by reflection."""
    padding = [(0, -length % side) for length in plane.shape]
    plane = np.pad(plane, padding, "symmetric")
    return plane.reshape(len(plane) // side, side, -1, side)


def typical_peak(plane: np.ndarray) -> float:
    """The median peak of the 32-pixel blocks in which something stands out from the noise; infinite with none."""
    noise = np.abs(np.diff(plane[::4], prepend=plane[::4, :1])).mean()  # about one deviation
    binned = blocks_of(plane, 4).mean((1, 3))  # which divides white noise by 4
    blocks = blocks_of(binned, 8)
    peaks = blocks.max((1, 3))
    has_signal = peaks - blocks.min((1, 3)) > 10 * noise / 4  # noise alone spans about 5 deviations in a block
    return float(np.median(peaks[has_signal])) if has_signal.any() else math.inf


def range_in_use(pixels: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest of [H, W, channels], but for hot and dead pixels and specks of debris."""
    is_measured = np.isfinite(pixels) & (pixels != SATURATED) & (pixels > NO_DATA)  # however many are not
    if not is_measured.any():
        return 0.0, 0.0
    low, common, rare = np.quantile(pixels[is_measured], [1e-4, 0.98, 1 - 1e-4], method="nearest").astype(float)
    plane = np.where(is_measured, pixels.astype(np.float32), np.float32(low)).max(2).clip(low, rare)
    # The content reaches twice as high as the typical object. An outlier lies as far beyond it again.
    high = np.clip(low + 2 * (typical_peak(plane) - low), common, rare)
    margin = high - low or math.inf
    kept = pixels[(pixels > low - margin) & (pixels < high + margin)]
    return float(kept.min()), float(kept.max())


def choose_levels(pictures: Iterable[Planes]) -> Levels:
    """The type's full range where the pictures make fair use of it, as a photo does; otherwise the range in use."""
    ranges = []  # [pictures, 1 or channels, 2]
    for planes in pictures:
        # Colours share one range, which keeps their balance; an instrument's channels do not.
        groups = np.dsplit(planes.pixels, 1 if planes.is_colour else planes.pixels.shape[2])
        ranges.append([range_in_use(group) for group in groups])
    levels = []
    for channel in zip(*ranges):
        low = float(np.min(channel))
        high = float(np.max(channel))
        white = white_of(high, planes.pixels.dtype) if planes.pixels.dtype.kind == "f" else 65535
        is_fair_use = low >= 0 and white / 4 < high <= white and high - low > white / 8
        levels.append((0, white) if is_fair_use or low == high else (low, high))
    return tuple(levels)


def is_deep(path: Path) -> bool:
    """Whether a file has more than 8 bits a channel. Only a TIFF is decoded for that."""
    if is_tiff(path):
        return read_tiff(path).pixels.itemsize > 1
    with open_header(path) as header:
        return header.mode.startswith(("I", "F")) or is_deep_colour(header)


def levels_of(paths: Iterable[Path]) -> Levels | None:
    """One scale for deep images that belong together, such as a clip's frames. None if the first has 8 bits."""
    paths = list(paths)
    if not paths or not is_deep(paths[0]):
        return None
    return choose_levels(planes for planes in map(read_planes, paths) if planes.pixels.itemsize > 1)


def to_rgb(path: Path, planes: Planes, levels: Levels | None = None) -> np.ndarray:
    """One channel as grey; two or three as red, green and blue. `path` is where they come from."""
    pixels = planes.pixels
    count = pixels.shape[2]
    if pixels.dtype == bool:
        pixels = hard_mask(pixels)
    elif pixels.dtype != np.uint8:
        warn_of_kind(path, f"{pixels.dtype.name} values are scaled to 8 bits")
        levels = levels or choose_levels([planes])
        if len(levels) != (1 if planes.is_colour else count):
            raise BadFile(f"{path}: has other channels than the pictures that it belongs with")
        low, high = np.array(levels, float).T  # [1 or channels] each
        scaled = np.nan_to_num((pixels - low) * (255 / (high - low)), copy=False)
        pixels = scaled.clip(0, 255).round().astype(np.uint8)
    if planes.is_negative:
        pixels = 255 - pixels
    if planes.is_colour:
        return np.ascontiguousarray(pixels)
    used = np.flatnonzero(np.ptp(pixels, axis=(0, 1)))  # a flat channel shows nothing and does not count
    if len(used) <= 1:
        return pixels.take([max(used, default=0)] * 3, axis=2)
    if count > 3:
        raise BadFile(f"{path}: has {count} channels, and at most 3 can be used; save those that matter")
    warn_of_kind(path, f"its {count} channels are read as colours, in the order red, green, blue")
    return np.pad(pixels, ((0, 0), (0, 0), (0, 3 - count)))


def read_image(path: Path, levels: Levels | None = None) -> np.ndarray:
    """uint8 RGB [H, W, 3]. A deep image is scaled by `levels` (see `levels_of`), or else by its own values."""
    return to_rgb(path, read_planes(path), levels)


# ---- Masks and labels


def white_of(top: float, dtype: np.dtype) -> int:
    """The value that customarily stands for white, or fully on, where the highest is `top`."""
    if top <= 1 and dtype.kind == "f":
        return 1
    return 255 if top <= 255 else 65535


def soft_mask(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    white = white_of(values.max(), values.dtype)
    return (values * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8)


def hard_mask(inside: np.ndarray) -> np.ndarray:
    return inside.astype(np.uint8) * np.uint8(255)


def alpha_of(planes: Planes) -> np.ndarray | None:
    alpha = None if planes.alpha is None else soft_mask(planes.alpha)
    return alpha if alpha is not None and alpha.min() < 255 else None


def read_alpha(path: Path) -> np.ndarray | None:
    """uint8 [H, W], or None if the picture is opaque."""
    return alpha_of(read_planes(path))


def as_mask(path: Path, values: np.ndarray) -> np.ndarray:
    """Two values, or a few labels, make a hard mask; anything else is soft. `path` is where they come from."""
    low = values.min()
    top = values.max()
    is_top = values == top
    if low < top and (is_top | (values == low)).all():
        return hard_mask(is_top)
    white = white_of(top, values.dtype)
    if white > 1 and top < white / 2 and (top < LABELS_BELOW or len(np.unique(values)) <= LABELS_BELOW):
        return hard_mask(values > 0)
    if 0 < top < 0.9 * white:
        warn_of_kind(path, "is read as a soft mask that is nowhere at full strength; a hard mask has two values")
    return soft_mask(values)


def read_mask(path: Path) -> np.ndarray:
    """uint8 [H, W], 255 on the foreground: from alpha if it varies, a palette's labels, or the brightest channel."""
    planes = read_planes(path)
    if planes.alpha is not None and planes.alpha.min() < planes.alpha.max():
        return as_mask(path, planes.alpha)
    channels = list(np.moveaxis(planes.pixels, 2, 0))
    brightest = functools.reduce(np.maximum, channels)  # many times faster than max(axis=2)
    is_coloured = any((channel != channels[0]).any() for channel in channels[1:])
    if planes.indices is not None and (is_coloured or brightest.max() < 128):  # a palette of labels, not of greys
        background = planes.indices.min() if planes.indices.min() < planes.indices.max() else 0
        return hard_mask(planes.indices > background)
    if is_coloured and not planes.is_colour:
        raise BadFile(f"{path}: has {len(channels)} channels, and a mask needs one")
    if is_coloured and brightest.min() == brightest.max():  # such as green on red
        luma = planes.pixels @ (0.3, 0.59, 0.11)  # how bright red, green and blue look
        brightest = luma if luma.min() < luma.max() else brightest
    return as_mask(path, np.nan_to_num(brightest))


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


# ---- Writing and resizing


def write_image(path: Path, image: np.ndarray, like: Path | None = None, alpha: bool = True) -> None:
    """`like` is the picture that `image` was made from. It gives its colour profile and, to an RGB image, its alpha."""
    from PIL import Image

    profile = None
    if like:
        source = read_planes(like)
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
