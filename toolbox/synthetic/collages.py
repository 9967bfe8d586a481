"""Cut-outs that move in front of a photo, and pages that scroll, filmed at any time."""

import io
import math
from pathlib import Path

import numpy as np

from toolbox.formats.images import resize
from toolbox.formats.video import import_av

COLLAGE_SIDE = 192  # pixels
COLLAGE_TIMES = (-1, 0, 1, 2)  # of the four inputs, in gaps

# A mover is a uint8 RGBA picture and its path [3, 2, 3]: the affine map from the collage into the picture, its
# velocity, and its acceleration.
Mover = tuple[np.ndarray, np.ndarray]
_AT_REST = np.zeros((3, 2, 3))
_AT_REST[0] = np.eye(2, 3)


def make_mover(picture: np.ndarray, zoom: float, speed: float, is_backdrop: bool, rng: np.random.Generator) -> Mover:
    """A picture that drifts by about `speed` pixels a gap, and turns and stretches as it goes."""
    height, width = picture.shape[:2]
    picture = resize(picture, math.ceil(height * zoom), math.ceil(width * zoom))
    spare = np.array(picture.shape[1::-1]) - COLLAGE_SIDE  # (x, y); `corner` is the collage's top left in the picture
    if is_backdrop:
        corner = spare * rng.uniform(0.2, 0.8, 2)
    else:
        corner = spare / 2 + rng.uniform(-70, 70, 2)
    start = np.column_stack([np.eye(2), corner])
    turn = rng.normal(0, speed / (1000 if is_backdrop else 120))  # radians a gap
    stretch = rng.normal(0, speed / (1500 if is_backdrop else 300), (2, 2))
    linear = np.array([[0, -turn], [turn, 0]]) + stretch
    pivot = spare / 2 - corner + COLLAGE_SIDE / 2  # the picture's centre, in the collage
    velocity = np.column_stack([linear, rng.normal(0, speed, 2) - linear @ pivot])
    acceleration = velocity * rng.normal(0, 0.15)
    acceleration[:, 2] += rng.normal(0, speed / 15, 2)
    return picture, np.stack([start, velocity, acceleration])


def make_ball(photo: np.ndarray, rng: np.random.Generator) -> Mover:
    """A small disc, of one colour with a little of the photo's texture, that may move by several diameters a gap."""
    offsets = np.indices((64, 64)) - 31.5
    colours = 0.7 * rng.uniform(0, 255, 3) + 0.3 * resize(photo, 64, 64)
    picture = np.dstack([colours, 255 * (np.hypot(*offsets) < 27)]).astype(np.uint8)
    picture, path = make_mover(picture, rng.uniform(0.12, 0.4), rng.uniform(5, 25), False, rng)
    path[1:, :, 2] += path[1:, :, :2] @ (picture.shape[0] / 2 - path[0, :, 2])  # its centre's motion
    path[1:, :, :2] = 0  # it does not spin
    return picture, path


def limbs_mask(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """A few thick and thin strokes from the middle outwards."""
    from PIL import Image, ImageDraw

    mask = Image.new("L", (width, height))
    for _ in range(rng.integers(1, 4)):
        strides = rng.normal(0, 0.17, (2, 2))
        points = np.cumsum([[0.5, 0.5], *strides], 0)
        points = points.clip(0.05, 0.95) * (width, height)
        thickness = math.ceil(min(height, width) * rng.uniform(0.03, 0.2))
        ImageDraw.Draw(mask).line(points.ravel().tolist(), 255, thickness, joint="curve")
    return np.array(mask)


def draw_overlay(rng: np.random.Generator) -> np.ndarray:
    """uint8 RGBA: lines of text and frames, as captions and games have them."""
    from PIL import Image, ImageDraw

    overlay = Image.new("RGBA", (COLLAGE_SIDE, COLLAGE_SIDE))
    pen = ImageDraw.Draw(overlay)
    for _ in range(rng.integers(2, 6)):
        left, top = rng.integers(0, COLLAGE_SIDE - 30, 2).tolist()
        colour: tuple = (255, 255, 255)
        if rng.random() >= 0.5:
            colour = tuple(rng.integers(0, 256, 3).tolist())
        if rng.random() < 0.3:
            right, bottom = (rng.integers(1, 60, 2) + [left, top]).tolist()
            thickness = int(rng.choice([1, 2, 30]))
            pen.rectangle((left, top, right, bottom), outline=colour, width=thickness)
        else:
            text = "".join(map(chr, rng.integers(48, 123, 14)))
            edge = int(rng.integers(2))  # pixels
            size = rng.uniform(9, 26)
            pen.text((left - 20, top), text, colour, font_size=size, stroke_width=edge, stroke_fill="black")
    return np.array(overlay)


def flatten_colours(picture: np.ndarray) -> np.ndarray:
    """A photo as a cartoon: a few flat colours."""
    from PIL import Image, ImageFilter

    smooth = Image.fromarray(picture).filter(ImageFilter.GaussianBlur(2))
    return np.array(smooth.quantize(6, Image.Quantize.FASTOCTREE).convert("RGB"))


def film(movers: list[Mover], time: float, shutter: float) -> np.ndarray:
    """float32 [side, side, 3]: the movers at a time, back to front, blurred over `shutter` gaps."""
    from PIL import Image

    image: np.ndarray = np.zeros((COLLAGE_SIDE, COLLAGE_SIDE, 3), np.float32)
    for pixels, path in movers:
        picture = Image.fromarray(pixels).convert("RGBa")  # times its alpha, so that exposures add up
        blurred = shutter > 0 and path[1].any()
        exposures = []
        instants = np.array([-1 / 3, 0, 1 / 3] if blurred else [0])
        for moment in time + shutter * instants:
            powers = [1, moment, moment**2 / 2]
            back = np.tensordot(powers, path, 1).ravel().tolist()
            method = Image.Resampling.BILINEAR if blurred else Image.Resampling.BICUBIC
            moved = picture.transform(image.shape[:2], Image.Transform.AFFINE, back, method)
            exposures.append(np.asarray(moved))
        layer = np.stack(exposures).mean(0, np.float32)
        image = image * (1 - layer[..., 3:] / 255) + layer[..., :3]
    return image


def compressed(image: np.ndarray, quality: int) -> np.ndarray:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


def recoded(frames: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Frames with even sides, after MPEG-4 or H.264 at a random quality."""
    av = import_av(Path("--codec_share"))
    is_old = rng.random() < 0.6
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output:
        step = str(rng.integers(2, 8))  # of MPEG-4's quantiser
        options = {"qmin": step, "qmax": step} if is_old else {"crf": str(rng.integers(16, 30))}
        stream = output.add_stream("mpeg4" if is_old else "libx264", 25, options | {"threads": "1"})
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        output.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def film_collage(photos: list[np.ndarray], masks: list[np.ndarray], t: float, rng: np.random.Generator) -> list:
    """Five uint8 [side, side, 3]: four inputs and the frame at t. One photo is the backdrop; the others are cut out."""
    is_cartoon = rng.random() < 0.1
    if is_cartoon:
        photos = [flatten_colours(photo) for photo in photos]
    has_overlay = rng.random() < 0.25
    is_fixed = rng.random() < (0.2 if has_overlay else 0.7)
    pace = math.exp(rng.uniform(1, 2.9))  # pixels a gap

    back, *things = rng.permutation(len(photos))
    opaque = np.dstack([photos[back], np.full_like(masks[back], 255)])
    zoom = COLLAGE_SIDE * rng.uniform(1.5, 2) / min(opaque.shape[:2])
    camera_speed = 0 if is_fixed else pace * rng.uniform(0.1, 0.6)
    movers = [make_mover(opaque, zoom, camera_speed, True, rng)]
    for thing in things:
        picture = np.dstack([photos[thing], masks[thing]])
        zoom = COLLAGE_SIDE * rng.uniform(0.4, 1.2) / min(picture.shape[:2])
        movers.append(make_mover(picture, zoom, pace * rng.uniform(0.3, 1.2), False, rng))
    movers += [make_ball(photos[back], rng) for _ in range(rng.integers(4))]
    if has_overlay:
        movers.append((draw_overlay(rng), _AT_REST))

    shutter = 0 if is_cartoon else rng.choice([0, 0.25, 0.5])  # gaps
    grain = rng.choice([0, 0.5, 1.5])  # grey levels
    quality = int(rng.integers(80, 100))
    fade = rng.uniform(-0.5, 0.5) * (rng.random() < 0.1)  # in each gap, a dissolve from or to another picture
    behind = resize(photos[things[0]], COLLAGE_SIDE, COLLAGE_SIDE) * rng.integers(2)  # or black
    frames = []
    for time in (*COLLAGE_TIMES, t):
        light = np.clip(1 - abs(fade) + fade * (time - 0.5), 0, 1)
        image = light * film(movers, time, shutter) + (1 - light) * behind
        image += grain * rng.standard_normal((COLLAGE_SIDE, COLLAGE_SIDE, 1), np.float32)
        image = image.clip(0, 255).round().astype(np.uint8)
        frames.append(compressed(image, quality) if grain else image)
    return frames


def _draw_page(photo: np.ndarray, side: int, ink: tuple, rng: np.random.Generator) -> np.ndarray:
    """uint8 RGBA: paragraphs, boxes and pictures on nothing. It is drawn at twice the size, like a shrunk screen."""
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGBA", (2 * side, 2 * side), (*ink, 0))
    pen = ImageDraw.Draw(page)
    size = int(rng.integers(11, 34))
    font = ImageFont.load_default(size)
    for top in range(0, 2 * side, round(size * rng.uniform(1.2, 2.5))):
        left = int(rng.integers(side))
        kind = rng.random()
        if kind < 0.65:
            letters = rng.choice(list("abcdefghijklmnopqrstuvwxyzAT    "), int(rng.uniform(2, 4) * side / size))
            pen.text((left // 4, top), "".join(letters), ink, font)
        elif kind < 0.72:
            right = left + int(rng.integers(side))
            bottom = top + 5 * size
            pen.rectangle((left, top, right, bottom), outline=(*ink, 120), width=2)
        elif kind < 0.8:
            height, width = rng.integers(20, 120, 2).tolist()
            picture = Image.fromarray(resize(photo, height, width))
            page.paste(picture, (left + side // 2, top))
    return np.array(page.reduce(2))


def film_page(photo: np.ndarray, t: float, rng: np.random.Generator) -> list:
    """Five frames as of a collage, of a page that scrolls under a bar. Behind it is one colour, or the photo."""
    shade = int(rng.choice([255, 255, 235, 20, 0]))
    backdrop = np.full((COLLAGE_SIDE, COLLAGE_SIDE, 4), (shade, shade, shade, 255), np.uint8)
    if rng.random() < 0.15:
        backdrop[..., :3] = resize(photo, COLLAGE_SIDE, COLLAGE_SIDE)
    contrasts = rng.integers(110, 200) + rng.integers(35, size=3)
    ink = tuple(np.abs(shade - contrasts).tolist())
    page = _draw_page(photo, 2 * COLLAGE_SIDE, ink, rng)
    bar = np.zeros_like(backdrop)
    bar_colour = (*rng.integers(256, size=3), 255)
    bar_height = max(rng.integers(-40, 60), 0)
    bar[:bar_height] = bar_colour

    path = _AT_REST.copy()
    path[0, :, 2] = COLLAGE_SIDE / 2
    axis = int(rng.random() < 0.8)  # mostly up or down
    direction = rng.choice([-1, 1])
    speed = direction * math.exp(rng.uniform(0.7, 3.7))  # pixels a gap
    acceleration = speed * rng.choice([0, 0.2]) * rng.normal()
    path[1:, axis, 2] = speed, acceleration
    movers = [(backdrop, _AT_REST), (page, path), (bar, _AT_REST)]
    frames = np.stack([film(movers, time, 0) for time in (*COLLAGE_TIMES, t)])
    return list(frames.clip(0, 255).round().astype(np.uint8))
