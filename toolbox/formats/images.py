"""Reading, writing and resizing pictures. An image is uint8 RGB [H, W, 3]."""

import contextlib
import dataclasses
import functools
import io
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from toolbox.formats.files import TIFF_SUFFIXES, UNREAD_ADVICE, UNREAD_SUFFIXES, BadFile, replacing
from toolbox.formats.messages import warn_of_kind

MAX_PIXELS = 120_000_000
ERASED = 2  # up to this alpha a colour is invisible; background removers leave such traces
Levels = tuple[tuple[float, float], ...]  # the values that become 0 and 255: one pair for all channels, or one each


# ---- Decoding


@dataclasses.dataclass
class Planes:
    """An image file's content, upright, with its values as stored."""

    pixels: np.ndarray  # [H, W, channels], of any type
    is_colour: bool  # the channels are red, green and blue; otherwise grey, or an instrument's
    alpha: np.ndarray | None  # uint8 [H, W]; None if the picture is opaque
    profile: bytes | None  # ICC, of an RGB space
    indices: np.ndarray | None = None  # [H, W], where the pixels come from a palette
    is_negative: bool = False  # 0 is shown as white


@contextlib.contextmanager
def reading_image(path: Path) -> Iterator[None]:
    """Turns whatever a decoder raises, and they raise many kinds, into a BadFile."""
    warnings.filterwarnings("ignore", module="PIL")  # these three complain of odd metadata, which is harmless
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    logging.getLogger("imagecodecs").setLevel(logging.CRITICAL)
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        if Path(path).suffix.lower() in UNREAD_SUFFIXES:
            reason = UNREAD_ADVICE
        raise BadFile(f"{path}: cannot be read as an image ({reason})") from error


def check_pixel_limit(width: int, height: int, values: int = 0) -> None:
    if width * height > MAX_PIXELS or values > 4 * MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels of up to 4 channels")


@contextlib.contextmanager
def open_header(path: Path) -> Iterator[Any]:
    """Pillow's image, with no pixel decoded yet."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # we have our own limit
    with reading_image(path), Image.open(path) as image:
        check_pixel_limit(image.width, image.height)
        image.filename = ""  # or Pillow maps the file into memory, which scrambles a TIFF that is stored sideways
        yield image


def is_deep_png(header: Any) -> bool:
    return header.format == "PNG" and ";16" in str(header.tile)  # its tile names a raw mode such as RGB;16B


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """`orientation` is 1 to 8, as EXIF and TIFF have it."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def read_with_pillow(path: Path) -> Planes:
    from imagecodecs import png_decode
    from PIL import ExifTags, Image, ImageCms, ImageOps

    with open_header(path) as image:
        if image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated:
            raise BadFile(f"{path}: is an animation of {image.n_frames} frames, not one picture")
        has_16_bits = is_deep_png(image)
        is_grey = Image.getmodebase(image.mode) == "L" or "LA;16" in str(image.tile[:1])
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        alpha = np.array(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
        indices = np.array(image) if image.mode == "P" else None
        if has_16_bits:  # of colour, Pillow keeps only the high bytes
            stored = np.atleast_3d(png_decode(Path(path).read_bytes()))
            pixels = upright(stored, orientation)[..., : 1 if is_grey else 3]
        elif is_grey:
            pixels = np.atleast_3d(np.array(image))[..., :1]
        elif image.mode == "CMYK" and profile:  # only the profile says how these inks look
            srgb = ImageCms.createProfile("sRGB")
            pixels = np.array(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"))
        else:
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return Planes(pixels, not is_grey, alpha, profile, indices)


def read_tiff(path: Path) -> Planes:
    """The values as stored. Pillow is left what must be interpreted: palettes, inks, faxes and a photo's alpha."""
    import tifffile

    with reading_image(path), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        pages = math.prod(size for axis, size in zip(series.axes, series.shape) if axis not in "YXCS")  # S: samples
        pages *= sum(other.shape == series.shape for other in tiff.series)  # smaller ones are previews
        if pages > 1:
            raise BadFile(f"{path}: is a stack of {pages} pages; save them apart, or mark them as channels")
        check_pixel_limit(page.imagewidth, page.imagelength, series.size)

        bits = page.bitspersample
        is_array = page.software == "tifffile.py"  # which marks booleans as negative, and a fourth channel as alpha
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        is_picture = not is_array and (bits < 8 or (is_rgb and bits == 8))
        suits_pillow = "C" not in series.axes and not (tiff.is_bigtiff and tiff.byteorder == ">")
        if suits_pillow and (is_picture or page.photometric > tifffile.PHOTOMETRIC.RGB):
            return read_with_pillow(path)

        places = [series.axes.index(axis) for axis in "YX"]
        pixels = np.moveaxis(series.asarray(), places, [0, 1])
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        pixels = upright(pixels, page.tags.valueof("Orientation", 1))
        alpha = None
        last = pixels[..., -1]
        is_solid = 0 < np.count_nonzero(last) <= 2 * np.sum(last == last.max())  # as real alpha mostly is
        is_unmarked = is_rgb and page.samplesperpixel == 4 and not page.extrasamples  # as OpenCV writes RGBA
        if (page.extrasamples in ((1,), (2,)) or is_unmarked) and (is_solid or not is_array):
            alpha = soft_mask(last)
            pixels = pixels[..., :-1]
            if page.extrasamples == (1,):  # the colours are stored times alpha
                white = white_of(last.max(), last.dtype)
                opacity = np.where(last, last / white, 1)[..., None]
                pixels = (pixels / opacity).clip(max=white).astype(pixels.dtype)
        is_colour = is_rgb and pixels.shape[2] == 3
        is_negative = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and bits >= 8
        return Planes(pixels, is_colour, alpha, page.iccprofile, is_negative=is_negative)


def read_planes(path: Path) -> Planes:
    is_tiff = Path(path).suffix.lower() in TIFF_SUFFIXES
    planes = read_tiff(path) if is_tiff else read_with_pillow(path)
    if planes.alpha is not None and planes.alpha.min() == 255:
        planes.alpha = None
    if planes.profile and planes.profile[16:20] != b"RGB ":  # the colour space in an ICC header
        planes.profile = None
    return planes


# ---- Images: what a file shows, in 8 bits


def to_bytes(values: np.ndarray) -> np.ndarray:
    clipped = np.nan_to_num(values, copy=False).clip(0, 255)
    return clipped.round().astype(np.uint8)


def read_visible(path: Path) -> Planes:
    """With 0 wherever alpha erases the picture, so that hidden colours reach no network and no output."""
    planes = read_planes(path)
    if planes.alpha is not None:
        planes.pixels[planes.alpha <= ERASED] = 0
    return planes


def typical_peak(plane: np.ndarray) -> float:
    """The median peak of the 32-pixel blocks in which something stands out from the noise; infinite with none."""
    from scipy import ndimage

    steps = np.diff(plane[::4], prepend=plane[::4, :1])
    noise = np.abs(steps).mean()  # about one deviation
    binned = shrunk(plane, 4)  # which divides white noise by 4
    peaks = ndimage.maximum_filter(binned, 8)[4::8, 4::8]
    floors = ndimage.minimum_filter(binned, 8)[4::8, 4::8]
    objects = peaks[peaks - floors > 10 * noise / 4]  # noise alone spans about 5 deviations in a block
    return float(np.median(objects)) if objects.size else math.inf


def range_in_use(pixels: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest of [H, W, 1 or 3], but for hot and dead pixels and specks of debris."""
    is_number = np.isfinite(pixels)
    saturated = np.uint16(65535)  # with a type, as a plain number would overflow float16
    is_measured = is_number & (pixels != saturated) & (pixels > -9999)  # -9999 or less marks a missing value
    if not is_measured.any():
        return 0.0, 0.0
    quantiles = np.quantile(pixels[is_measured], [0.0001, 0.98, 0.9999], method="nearest")
    low, common, high = quantiles.astype(float)
    if pixels.shape[2] == 1:  # an instrument's picture reaches twice as high as its typical object
        plane = np.where(is_measured, pixels, low).clip(low, high)
        peak = typical_peak(plane[..., 0].astype(np.float32))
        high = np.clip(2 * peak - low, common, high)
    margin = high - low or math.inf  # an outlier lies as far beyond the range again
    is_near = (pixels >= low - margin) & (pixels <= high + margin)
    kept = pixels[is_number & is_near]
    return float(kept.min()), float(kept.max())


def choose_levels(pictures: Iterable[Planes]) -> Levels | None:
    """The type's full range where the pictures make fair use of it, as a photo does; otherwise the range in use."""
    ranges = []  # [pictures, 1 or channels, 2]
    tops: dict[np.dtype, float] = {}  # the highest value of each type
    for planes in pictures:
        # Colours share one range, which keeps their balance; an instrument's channels do not.
        count = 1 if planes.is_colour else planes.pixels.shape[2]
        ranges.append([range_in_use(group) for group in np.dsplit(planes.pixels, count)])
        tops[planes.pixels.dtype] = max(np.max(ranges[-1]), tops.get(planes.pixels.dtype, 0))
    whites = {white_of(top, dtype) if dtype.kind == "f" else 65535 for dtype, top in tops.items()}
    if len(whites) != 1 or len(set(map(len, ranges))) != 1:  # no pictures, or not in one unit
        return None
    dtype = np.result_type(*tops)
    levels = []
    for channel in zip(*ranges):
        low = float(np.min(channel))
        high = float(np.max(channel))
        white = white_of(high, dtype) if dtype.kind == "f" else 65535
        is_fair_use = low >= 0 and white / 4 < high <= white and high - low > white / 8
        levels.append((0, white) if is_fair_use or low == high else (low, high))
    return tuple(levels)


def is_deep(path: Path) -> bool:
    """Whether a file has more than 8 bits a channel. Only a TIFF is decoded for that."""
    with contextlib.suppress(BadFile):  # it is named when it is read
        if Path(path).suffix.lower() in TIFF_SUFFIXES:
            return read_tiff(path).pixels.itemsize > 1
        with open_header(path) as header:
            return header.mode.startswith(("I", "F")) or is_deep_png(header)
    return False


def levels_of(paths: Iterable[Path]) -> Levels | None:
    """One scale for deep images that belong together, such as a clip's frames or a mosaic's tiles; None without any."""
    return choose_levels(read_visible(path) for path in paths if is_deep(path))


def read_image(path: Path, levels: Levels | None = None, channel: int = 0) -> np.ndarray:
    """uint8 RGB [H, W, 3]; or with a `channel`, counted from 1, that one alone as grey.

    A deep image is scaled by `levels` (see `levels_of`), or else by its own values.
    """
    planes = read_visible(path)
    count = planes.pixels.shape[2]
    if channel > count > 1:
        raise BadFile(f"{path}: has {count} channels, so there is no --channel={channel}")
    if channel and count > 1:
        planes.pixels = planes.pixels[..., [channel - 1]]
    elif count > 3:
        raise BadFile(f"{path}: has {count} channels, and at most 3 can be used; save those that matter")
    pixels = planes.pixels
    if pixels.dtype == bool:
        pixels = hard_mask(pixels)
    elif pixels.dtype != np.uint8:
        warn_of_kind(path, f"{pixels.dtype.name} values are scaled to 8 bits")
        levels = levels or choose_levels([planes])
        low, high = np.array(levels, float).T  # [1 or channels] each
        pixels = to_bytes((pixels - low) * (255 / (high - low)))
    if planes.is_negative:
        pixels = 255 - pixels
    if pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    if pixels.shape[2] == 2:  # as red and green
        return np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    return np.ascontiguousarray(pixels)


def read_alpha(path: Path) -> np.ndarray | None:
    """uint8 [H, W], or None if the picture is opaque."""
    return read_planes(path).alpha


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
    return to_bytes(values * np.float32(255 / white))


def hard_mask(inside: np.ndarray) -> np.ndarray:
    return inside.astype(np.uint8) * np.uint8(255)


def as_mask(values: np.ndarray) -> np.ndarray:
    """Two values, or up to 16 low ones such as 0/1/2, make a hard mask; anything else is soft."""
    low = values.min()
    top = values.max()
    is_top = values == top
    if low < top and (is_top | (values == low)).all():
        return hard_mask(is_top)
    white = white_of(top, values.dtype)
    if white > 1 and top < white / 2 and len(np.unique(values)) <= 16:
        return hard_mask(values > 0)
    if 0 < top < 0.9 * white:  # a shape painted in one grey, with soft edges, is fully on; so is a 12-bit mask
        painted = values[values > top / 4]
        level = np.median(painted)
        if np.mean(np.abs(painted - level) < level / 10) > 0.5:
            return to_bytes(values * (255 / level))
        if 255 < top < 4096:
            return to_bytes(values * (255 / 4095))
    return soft_mask(values)


def colour_mask(path: Path, pixels: np.ndarray, indices: np.ndarray | None = None) -> np.ndarray:
    """The mask that [H, W, channels] shows. Only grey can be soft: a colour is a label, not a strength."""
    brightest = functools.reduce(np.maximum, np.moveaxis(pixels, 2, 0))  # many times faster than max(axis=2)
    if (pixels == brightest[..., None]).all():
        return as_mask(brightest)
    labels = pixels @ (0.3, 0.59, 0.11) if indices is None else indices  # the darkest colour is the background
    is_lossless = Path(path).suffix.lower() in {".png", ".bmp", ".gif"} | TIFF_SUFFIXES
    if is_lossless and 1 < len(np.unique(labels)) <= 64:
        inside = labels > labels.min()
        white = white_of(brightest.max(), pixels.dtype)
        is_light = indices is None and labels.min() > white / 5  # as both ends of a diverging colour map are
        may_be_paper = (pixels[inside] > 0.9 * white).all(1).any() and brightest[~inside].max() > white / 4
        if is_light or may_be_paper:
            raise BadFile(f"{path}: any of its colours may be the background; save it as white on black")
        return hard_mask(inside)
    if np.quantile(brightest, 0.01) > brightest.max() / 8:  # such as a colour map, saved as JPEG
        raise BadFile(f"{path}: a mask in colour needs flat colours or a black background; save it as white on black")
    return hard_mask(brightest > brightest.max() / 3)


def read_mask(path: Path) -> np.ndarray:
    """uint8 [H, W], 255 on the foreground: from alpha if it varies, or else from the values as stored."""
    planes = read_planes(path)
    if planes.alpha is not None and np.ptp(planes.alpha):
        return as_mask(planes.alpha)
    if planes.pixels.shape[2] not in (1, 3):
        raise BadFile(f"{path}: has {planes.pixels.shape[2]} channels, and a mask needs one")
    return colour_mask(path, np.nan_to_num(planes.pixels), planes.indices)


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
    sizes = [f"{image.shape[1]}x{image.shape[0]}" for image in (first, second)]
    if sizes[0] != sizes[1]:
        raise BadFile(f"{first_name} is {sizes[0]} but {second_name} is {sizes[1]}")


# ---- Writing and resizing


def write_image(path: Path, image: np.ndarray, like: Path | None = None) -> None:
    """Grey, RGB or RGBA, with the colour profile of the file `like`. No other metadata is written: no location."""
    from PIL import Image

    profile = read_planes(like).profile if like else None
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
    from PIL import Image, ImageOps

    return np.array(ImageOps.fit(Image.fromarray(image), (width, height), Image.Resampling.BILINEAR))


def shrunk(image: np.ndarray, times: int) -> np.ndarray:
    from PIL import Image

    return np.array(Image.fromarray(image).reduce(times)) if times > 1 else image
