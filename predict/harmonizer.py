"""The harmonizer on people's files. A picture is a video of one frame."""

import functools
import io
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms
from torch import Tensor

from configurator import UserError
from data import parse_arguments, progress, to_json, whole_mask
from models import Filters, colour_map, recolour
from predict.jobs import Job, list_inputs, match_inputs, predict_all, without_stray_videos
from toolbox.formats import images, video
from toolbox.formats.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, BadFile, read_json, write_text
from toolbox.formats.video import CODEC_NOISE, is_video

Frames = Iterator[tuple[Fraction, np.ndarray]]  # RGBA, each with its time in seconds


def read_frames(path: Path) -> Frames:
    if is_video(path):
        return video.read_video(path, alpha=True)
    image = images.read_image(path)
    alpha = images.read_alpha(path)
    if alpha is None:
        alpha = whole_mask(image)
    return iter([(Fraction(0), np.dstack([image, alpha]))])


def write_frames(path: Path, frames: Frames, like: Path) -> None:
    """`like` gives a video its timing and sound, and a picture its colour profile."""
    if is_video(like):
        counted = progress(frames, total=video.video_length(like), unit="frame")
        opaque = ((now, over_black(frame)) for now, frame in counted)
        video.write_video(path, opaque, video.video_rate(like), like)
    else:
        _, frame = next(frames)
        is_opaque = frame[..., 3].min() == 255
        images.write_image(path, frame[..., :3] if is_opaque else frame, like)


def over_black(frame: np.ndarray) -> np.ndarray:
    """RGB. Merely to drop the alpha would show what was erased."""
    premultiplied = Image.fromarray(frame).convert("RGBa")
    return np.array(premultiplied)[..., :3]


def read_masks(path: Path, film: Path) -> Iterator[np.ndarray]:
    """The mask of each frame: one image for all, or the frames of a mask video."""
    if not is_video(path):
        yield from itertools.repeat(images.read_mask(path))
    count = video.video_length(path)
    needed = video.video_length(film) if is_video(film) else 1
    if count != needed:
        raise BadFile(f"{path}: has {count} frames and {film} has {needed}; a mask needs its frame rate and length")
    for _, frame in read_frames(path):
        red, green, blue, alpha = np.moveaxis(frame, 2, 0)
        if alpha.min() < 255:
            mask = alpha
        elif np.ptp([red, green, blue], axis=0).max() > 4 * CODEC_NOISE:
            mask = images.colour_mask(path, frame[..., :3])
        else:
            mask = green
        yield images.as_mask(np.where(mask > CODEC_NOISE, mask, 0))


def read_masked(path: Path, mask_path: Path | None) -> Iterator[tuple[Fraction, np.ndarray, np.ndarray]]:
    """(time, frame, mask). Without a mask, all is foreground."""
    masks = read_masks(mask_path, path) if mask_path else None
    for now, frame in read_frames(path):
        mask = next(masks) if masks else whole_mask(frame)
        images.check_sizes(frame, path, mask, mask_path)
        yield now, frame, mask


def visible_part(frame: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The RGB picture and the mask that decide the correction. Erased pixels repeat the visible background."""
    erased = frame[..., 3] <= CODEC_NOISE
    if not erased.any():
        return frame[..., :3], mask
    outside = mask == mask.min()
    if (erased | ~outside).all():  # no background is visible
        mask = whole_mask(frame)
        outside = mask > 0
    image = frame[..., :3].copy()
    image[erased] = np.resize(image[outside & ~erased], (erased.sum(), 3))
    return image, np.where(erased, mask.min(), mask)


def check_is_pasted(path: Path, mask_path: Path) -> None:
    """A cut-out is a mask only for a picture that shows it. On the bare background it would recolour that."""
    if not is_video(mask_path) and images.read_alpha(mask_path) is None:
        return
    _, cutout = next(read_frames(mask_path))
    solid = cutout[..., 3] > 255 - CODEC_NOISE
    own = cutout[..., 1][solid]  # green
    commonest = np.sort(np.bincount(own))[-8:]
    is_photo = commonest.sum() < 0.8 * len(own)  # a painted mask has a few flat colours
    if is_photo and not solid.all():
        _, frame, _ = next(read_masked(path, mask_path))
        shown = frame[..., 1][solid]
        if np.cov(own, shown)[0, 1] <= 0.3 * own.std() * shown.std():  # their correlation; a flat picture has none
            raise BadFile(
                f"{mask_path}: is a cut-out that {path} does not show; to paste it, give it as --input with "
                "--background, or else save its alpha as a grey mask"
            )


# ---- Pasting a cut-out


def unpremultiplied(cutout: np.ndarray) -> np.ndarray:
    """Some tools, such as rembg, store colours times alpha. No file says so, but the soft edge shows it."""
    alpha = cutout[..., 3]
    is_soft = (alpha > CODEC_NOISE) & (alpha < 255)
    cover = alpha[is_soft].astype(int)
    level = cutout[is_soft, :3].max(1)
    is_faint = cover < 128
    if is_faint.all() or not is_faint.any():
        return cutout
    is_bounded = np.mean(level <= cover + CODEC_NOISE) > 0.95  # a product cannot exceed its alpha
    fades = level[is_faint].mean() < 0.7 * level[~is_faint].mean()  # a dark object is bounded too, but does not fade
    if not (is_bounded and fades):
        return cutout
    premultiplied = Image.frombytes("RGBa", alpha.shape[::-1], cutout.tobytes())
    return np.array(premultiplied.convert("RGBA"))


def converted(frame: np.ndarray, path: Path, like: Path) -> np.ndarray:
    """From the colour profile of `path` to that of `like`. A video, or a picture without one, is taken for sRGB."""
    profiles = [None if is_video(file) else images.read_planes(file).profile for file in (path, like)]
    if profiles[0] == profiles[1]:
        return frame
    source, target = (io.BytesIO(profile) if profile else ImageCms.createProfile("sRGB") for profile in profiles)
    return np.array(ImageCms.profileToProfile(Image.fromarray(frame), source, target))


def read_cutouts(path: Path, mask_path: Path | None) -> Frames:
    """With straight alpha, cut further by the mask if there is one."""
    for i, (now, frame, mask) in enumerate(read_masked(path, mask_path)):
        cutout = unpremultiplied(frame)
        alpha = np.minimum(cutout[..., 3], mask)
        if i == 0 and not mask_path and alpha.min() == 255:
            raise BadFile(f"{path}: has no transparency, so pasting it needs a --mask")
        alpha *= alpha > (CODEC_NOISE if is_video(path) else images.ERASED)
        yield now, np.dstack([cutout[..., :3], alpha])


def read_layers(path: Path, mask_path: Path | None, background: Path) -> Iterator[tuple]:
    """(time, cut-out, background). A moving cut-out sets the length; a still one lasts as long as its background."""
    cutouts = read_cutouts(path, mask_path)
    if not is_video(path):
        cutout = converted(next(cutouts)[1], path, background)
        yield from ((now, cutout, frame) for now, frame in read_frames(background))
    elif not is_video(background):
        frame = converted(next(read_frames(background))[1], background, path)
        yield from ((now, cutout, frame) for now, cutout in cutouts)
    else:
        video.warn_frames_only(background)
        backgrounds = looped(background)
        end = Fraction(-1)
        for now, cutout in cutouts:
            while end <= now:
                end, frame = next(backgrounds)
            yield now, cutout, frame


def looped(path: Path) -> Frames:
    """A video's frames, over and over, each with the time at which it ends."""
    frame_time = 1 / video.video_rate(path)
    end = Fraction(0)
    while True:
        start = end
        for now, frame in read_frames(path):
            end = start + now + frame_time
            yield end, frame


def placed(cutout: np.ndarray, size: tuple, place: tuple, scale: float, path: Path) -> np.ndarray:
    """The cut-out at its place and scale, on a transparent layer of `size` (height, width)."""
    own_size = np.array(cutout.shape[:2])
    scale = scale or min(1, *(size / own_size))
    height, width = (max(round(side * scale), 1) for side in own_size)
    left = round(place[0] * size[1] - width / 2)
    top = round(place[1] * size[0] - height / 2)
    if height * width > images.MAX_PIXELS:
        raise BadFile(f"{path}: would be {width}x{height}, which is too large; --scale is a factor, such as 0.5")
    if not (-width < left < size[1] and -height < top < size[0]):
        raise BadFile(f"{path}: lies outside its background; --place is two fractions of the frame, such as 0.5,0.7")
    layer = Image.new("RGBA", size[::-1])
    layer.paste(Image.fromarray(images.resize(cutout, height, width)), (left, top))
    return np.array(layer)


def over(layer: np.ndarray, background: np.ndarray) -> np.ndarray:
    return np.array(Image.alpha_composite(Image.fromarray(background), Image.fromarray(layer)))


def read_composites(inputs: dict[str, Path], place: tuple, scale: float) -> Iterator[tuple]:
    """(time, composite, mask, parts). The parts of a paste are its layer and its background; otherwise None."""
    path = inputs["image"]
    if "background" not in inputs:
        yield from ((*frame, None) for frame in read_masked(path, inputs.get("mask")))
        return
    for now, cutout, background in read_layers(path, inputs.get("mask"), inputs["background"]):
        layer = placed(cutout, background.shape[:2], place, scale, path)
        yield now, over(layer, background), layer[..., 3], (layer, background)


# ---- Harmonizing


def write_cube(path: Path, apply: Callable[[Tensor], Tensor], device: torch.device) -> None:
    """A map from colour to colour as a 3D look-up table, in which red changes fastest."""
    axis = torch.linspace(0, 1, 33, device=device)
    lattice = torch.cartesian_prod(axis, axis, axis).flip(1)  # [33^3, 3]
    colours = apply(lattice.T[None, :, None])[0, :, 0].T
    rows = "".join(f"{r:.6f} {g:.6f} {b:.6f}\n" for r, g, b in colours.tolist())
    write_text(path, f"LUT_3D_SIZE {len(axis)}\n{rows}")


def harmonize_file(estimate: Callable, filters: Filters, cfg: Any, device: torch.device, job: Job) -> None:
    path = job.inputs["image"]
    is_paste = "background" in job.inputs
    edited = job.inputs.get("arguments")
    if "mask" in job.inputs and not is_paste and not edited:
        check_is_pasted(path, job.inputs["mask"])
    lines = []  # each frame's arguments, as JSON

    def harmonized() -> Frames:
        given = read_json(edited) if edited else {}
        arguments = cfg.strength * parse_arguments(given, filters, edited).to(device)
        then = -math.inf  # seconds: when the model last saw the object
        for now, composite, mask, parts in read_composites(job.inputs, cfg.place, cfg.scale):
            image, visible_mask = visible_part(composite, mask)
            if not edited and mask.any():  # an exponential moving average
                memory = math.exp((then - now) / cfg.smoothing) if cfg.smoothing else 0
                arguments = estimate(image, visible_mask).lerp(arguments, memory)
                then = now
            lines.append(to_json(dict(zip(filters, arguments[0].tolist()))) + "\n")

            apply = colour_map(image, arguments, filters)
            if "cube" in job.outputs:
                write_cube(job.outputs["cube"], apply, device)
            if parts:  # recolour before blending, or the background that shows through a soft edge would change too
                layer, background = parts
                yield now, over(recolour(layer, images.hard_mask(mask > 0), apply, device), background)
            else:
                yield now, recolour(composite, mask, apply, device)

    like = job.inputs["background"] if is_paste and not is_video(path) else path
    write_frames(job.outputs["result"], harmonized(), like)
    if is_paste:
        composites = read_composites(job.inputs, cfg.place, cfg.scale)
        write_frames(job.outputs["composite"], (frame[:2] for frame in composites), like)
    if "arguments" in job.outputs:
        write_text(job.outputs["arguments"], "".join(lines))


def harmonizer_jobs(
    source: str, mask: str | None, arguments: str, output: Path, cube: bool, background: str = ""
) -> list[Job]:
    """One job for each image or video. `mask` is None where none is needed, and the other inputs may be empty."""
    media = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    sources = without_stray_videos(list_inputs(source, "input", media), mask or "", "mask")
    found = {"image": sources}  # by role, then by stem
    if mask is not None:
        found["mask"] = match_inputs(sources, mask, "mask", media)
    if arguments:
        found["arguments"] = match_inputs(sources, arguments, "arguments", {".json"})
    if background:
        found["background"] = match_inputs(sources, background, "background", media)

    jobs = []
    for stem, path in sources.items():
        inputs = {role: paths[stem] for role, paths in found.items()}
        suffixes = {"result": ".png", "arguments": ".json"}
        if videos := [file for file in (path, inputs.get("background", path)) if is_video(file)]:
            suffixes = {"result": video.video_suffix(videos[0]), "arguments": ".jsonl"}
        elif cube:
            suffixes["cube"] = ".cube"
        outputs = {role: output / f"{stem}{suffix}" for role, suffix in suffixes.items()}
        if background:
            outputs["composite"] = output / "composite" / outputs["result"].name
        if arguments and outputs["arguments"].exists() and outputs["arguments"].samefile(inputs["arguments"]):
            del outputs["arguments"]  # the user edited it in place, so it is an input
        jobs.append(Job(stem, inputs, outputs))
    return jobs


def harmonize_files(estimate: Callable, filters: Filters, cfg: Any, device: torch.device) -> None:
    """estimate(image, mask) gives the arguments [1, filters] of one frame."""
    needs_mask = cfg.model != "enhancer" and not cfg.background
    mask = cfg.mask if cfg.mask or needs_mask else None
    jobs = harmonizer_jobs(cfg.input, mask, cfg.arguments, Path(cfg.output), cfg.cube, cfg.background)
    if not cfg.background and (cfg.scale or cfg.place != (0.5, 0.5)):
        raise UserError("--place and --scale need a --background to paste onto")
    if cfg.cube and not any("cube" in job.outputs for job in jobs):
        raise UserError("--cube needs a picture: one table cannot follow a video")
    predict_all(jobs, functools.partial(harmonize_file, estimate, filters, cfg, device))
