"""Segmenting people's pictures."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from data import Objects, Scene, describe_objects, find_scenes, object_files, save_object_tables, save_objects, say
from predict.jobs import Job, list_inputs, predict_all
from toolbox.formats.files import child, list_files, warn_of_skipped
from toolbox.formats.images import read_image, read_mask, resize
from toolbox.formats.labels import cellpose_pictures
from toolbox.formats.messages import counted

_Finder = Callable[[np.ndarray], Objects]  # the script's `find_objects`, with its model and settings


def list_scene_inputs(name: str) -> dict[str, Path]:
    """Images to predict. Of a whole data set, the training images, under the names that stage 2 looks for."""
    root = Path(name)
    if not name or not root.is_dir():
        return list_inputs(name, "input")
    if list_files(root) and not child(root, "annotations", "images", "leftImg8bit", "data_2d_raw"):
        inputs = list_inputs(name, "input")  # its own pictures, whatever lies beside or below them
        masks = cellpose_pictures(inputs.values())
        warn_of_skipped(root, list(masks), "they are labels of the other pictures")
        return {stem: path for stem, path in inputs.items() if path not in masks}
    scenes, _, _ = find_scenes(root)
    if scenes:
        say(f"{name} is a data set: segmenting its {len(scenes)} training images")
    return {scene.name: Path(str(scene.image)) for scene in scenes} or list_inputs(name, "input")


def segment_file(find: _Finder, model: Any, cfg: Any, void_mask: np.ndarray | None, job: Job) -> dict:
    """Write one image's pictures. Returns what panoptic.json and segments.csv say of it."""
    path = job.inputs["image"]
    image = read_image(path, channel=cfg.channel)
    objects = find(image)
    instances, _, label, confidences, scale = objects
    removed = model.is_thing[label.classes[1:]].sum() - instances.max()  # the label still lists what became void
    if void_mask is not None:
        height, width = image.shape[:2]
        label.ids[resize(void_mask, height, width, nearest=True) > 127] = 0
        objects = describe_objects(label, confidences, model.categories, scale)
    return save_objects(Path(cfg.output), Scene(job.name, path), image, objects) | {"removed": removed}


def segment_files(find: _Finder, model: Any, cfg: Any) -> None:
    folder = Path(cfg.output)
    shared_inputs = {"void_mask": Path(cfg.void_mask)} if cfg.void_mask else {}
    void_mask = read_mask(Path(cfg.void_mask)) if cfg.void_mask else None
    jobs = []
    for stem, path in list_scene_inputs(cfg.input).items():
        jobs.append(Job(stem, {"image": path} | shared_inputs, object_files(folder, stem)))

    def finish(entries: list[dict]) -> None:
        save_object_tables(folder, model.categories, entries)
        if removed := sum(entry["removed"] for entry in entries):
            limits = [f"--{name}={model.thresholds(cfg)[name]:.3g}" for name in ("min_confidence", "min_area")]
            say(f"not counted: {counted(removed, 'object')} under {' or '.join(limits)}")

    work = functools.partial(segment_file, find, model, cfg, void_mask)
    predict_all(jobs, work, finish, [folder / "panoptic.json", folder / "segments.csv"])
