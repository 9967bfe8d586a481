"""Small data sets and videos on disk, in the layouts that users bring."""

import functools
import math
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image
from plain_robot import random_robot, render_robot

from toolbox.formats.files import stable_order
from toolbox.formats.messages import first_of_kind, warn_once
from toolbox.synthetic.scenes import draw_scene, make_scene


def forget_notices():
    """Each notice is given once in a process; a test that expects one starts afresh."""
    warn_once.cache_clear()
    first_of_kind.clear()


def save(path, array, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return Path(path)


@functools.cache
def scene(seed=0, size=48, time=0):
    return draw_scene(make_scene(seed, size), size, time)[0]


def write_tiny_data(task, root):
    """Six training items and one or two for validation. Item 3 is always among the training ones."""
    for i in range(7):
        split = root / ("train" if i < 6 else "val")
        if task in ("harmonizer", "homography", "template"):
            save(split / f"{i}.png", scene(i))
        elif task == "interp":
            for time in range(7):
                save(split / f"{i}/{time}.png", scene(i, 32, time))
        elif task == "panoptic":
            layers = make_scene(i, 48)
            image, owner = draw_scene(layers, 48)
            save(root / f"images/{i}.png", image)
            save(root / f"classes/{i}.png", np.uint8([1 + (layer.label > 1) for layer in layers])[owner])
            save(root / f"instances/{i}.png", owner.astype(np.uint8))
            (root / "classes.txt").write_text("1, backdrop, stuff\n2, object, thing\n")
        else:
            save(split / f"{i}.png", render_robot(random_robot(i), 32))
            np.savetxt(split / f"{i}.csv", 1000 * random_robot(i), delimiter=",")


def item_image(task, root, validation):
    names = {"interp": ("train/3/2.png", "val/6/2.png"), "panoptic": ("images/3.png", "images/4.png")}
    if task == "panoptic" and validation:
        return root / f"images/{stable_order(map(str, range(7)), str)[0]}.png"
    return root / names.get(task, ("train/3.png", "val/6.png"))[validation]


def write_video(path, images, rate=24, audio=False, colorspace=None, rotation=0):
    options = {"movflags": "faststart"} if str(path).endswith(".mp4") else {}
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream("libx264", rate, {"crf": "10"})
        video.height, video.width = images[0].shape[:2]
        video.pix_fmt = "yuv444p"
        if colorspace:
            video.codec_context.colorspace = colorspace
        sound = container.add_stream("aac", 8000, layout="mono") if audio else None
        for image in images:
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
                format="yuv444p", dst_colorspace=colorspace, threads=1
            )
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if sound:
            tone = np.sin(np.arange(int(8000 * len(images) / rate), dtype=np.float32))[None] / 2
            frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = 8000, 0, Fraction(1, 8000)
            container.mux([*sound.encode(frame), *sound.encode()])
    if rotation:
        cos, sin = round(math.cos(math.radians(rotation))), round(math.sin(math.radians(rotation)))
        set_display_matrix(path, cos, -sin, sin, cos)
    return Path(path)


def set_display_matrix(path, a, b, c, d):
    """Tell players to show an MP4's point (x, y) at (a x + c y, b x + d y), as phones do."""
    content = bytearray(Path(path).read_bytes())
    start = content.index(b"tkhd") + 44
    struct.pack_into(">5i", content, start, a << 16, b << 16, 0, c << 16, d << 16)
    Path(path).write_bytes(content)


def probe(path):
    """A video's frames, rate, duration in seconds, and audio bytes, read without the project's code."""
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)]
        stream = container.streams.video[0]
        rate, seconds = stream.average_rate, float(stream.duration * stream.time_base)
    with av.open(str(path)) as container:
        sound = b"".join(map(bytes, container.demux(audio=0))) if container.streams.audio else b""
    return frames, rate, seconds, sound
