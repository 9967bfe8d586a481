"""A panoptic label in memory, the pictures that hold labels, and telling those from photos."""

import collections
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolbox.formats.files import BadFile, by_stem, child, list_files, warn_of_skipped
from toolbox.formats.images import read_ids, read_mask, read_planes

BACKGROUND_NAMES = ("background", "_background_", "__background__")  # in any case
CELLPOSE_ENDING = re.compile(r"(_cp)?_masks?$|_(cp_output|cellprob|flows|dP)$")  # of a mask, or of a by-product
LABEL_WORD = re.compile(  # in a path in lower case
    r"(?<![a-z])(label|annot|segmentation|instance|panoptic|ground.?truth"
    r"|(mask|matte|alpha|trimap|seg|class|classe|gt|gtfine|gtcoarse)s?(?![a-z]))"
)


class Category(NamedTuple):
    id: int  # as the label files have it
    name: str
    isthing: int  # 1: countable objects; 0: stuff


class Panoptic(NamedTuple):
    ids: np.ndarray  # [H, W]: each pixel's segment; 0 is void
    classes: np.ndarray  # [segments + 1]: indices into the categories; -1 for void
    crowd: np.ndarray  # [segments + 1]: things whose instances are not told apart


def thing_flags(categories: Sequence[Category]) -> np.ndarray:
    return np.array([category.isthing for category in categories], bool)


def from_maps(classes: np.ndarray, instances: np.ndarray, is_thing: np.ndarray) -> Panoptic:
    """One segment for each class of stuff and each instance. Thing pixels without an instance are a crowd."""
    is_thing = np.append(is_thing, False)  # void is -1, which picks the appended False
    instances = np.where(is_thing[classes], instances, 0)  # stuff has no instances
    keys = (classes.astype(np.int64) + 1) * 2**32 + instances  # one number for each (class, instance); void is 0
    segment_keys = np.union1d(keys, [0])
    segment_classes = segment_keys // 2**32 - 1
    has_no_instance = segment_keys % 2**32 == 0
    ids = np.searchsorted(segment_keys, keys).astype(np.int32)
    return Panoptic(ids, segment_classes, crowd=is_thing[segment_classes] & has_no_instance)


def look_up(values: np.ndarray, table: dict[int, int], path: Path) -> np.ndarray:
    """table[value] for each of the values that `path` holds."""
    keys = np.array(sorted(table))
    places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
    unknown = values[keys[places] != values]
    if unknown.size:
        advice = "; labels must hold ids, not colours" if unknown[0] > 255 else ""
        raise BadFile(f"{path}: unknown label id {unknown[0]}{advice}")
    return np.array([table[key] for key in keys], np.int32)[places]


def connected_parts(numbers: np.ndarray) -> np.ndarray:
    """The regions of equal value, numbered from 1. What is 0 stays so."""
    from skimage.measure import label

    return label(numbers, connectivity=1)


def read_instances(path: Path) -> np.ndarray:
    """Instance numbers, 0 on the background. A binary mask is split into its connected parts."""
    if path.suffix.lower() in (".jpg", ".jpeg"):  # it can hold no more than a binary mask
        return connected_parts(read_mask(path) > 127)
    numbers = read_ids(path).clip(min=0)
    highest = numbers.max()
    is_between = (numbers > 0) & (numbers < highest)
    # White on black, with greys that come in specks and not as objects, is a binary mask with soft edges.
    is_white = highest in (0xFF, 0xFFFF, 0xFFFFFF)
    is_soft = is_white and is_between.sum() < 4 * connected_parts(numbers * is_between).max()
    return connected_parts(numbers > highest / 2) if is_soft or not is_between.any() else numbers


def holds_classes(instances: np.ndarray) -> bool:
    """In a map of classes, unlike one of instances, a few values each cover several separate parts."""
    values = len(np.unique(instances[instances > 0]))
    areas = np.bincount(connected_parts(instances).ravel())[1:]
    return 0 < values <= 16 and (areas > areas.max() / 10).sum() >= 2 * values  # specks aside


def pair_masks(folder: Path) -> dict[Path, Path | None]:
    """Each image's mask, in masks/ or instances/ or as <stem>_masks beside it. Empty if no image has one."""
    files = by_stem(list_files(child(folder, "images") or folder))
    mask_folder = child(folder, "masks", "instances")
    masks = by_stem(list_files(mask_folder)) if mask_folder else files
    endings = ["", "_mask", "_masks", "_cp_masks"]  # a_masks, which a person drew, comes before Cellpose's own
    pairs = {}
    for stem, image in files.items():
        if not CELLPOSE_ENDING.search(stem):
            names = [start + ending for start in (stem, stem.removesuffix("_img")) for ending in endings]
            found = [masks[name] for name in names if name in masks and masks[name] != image]
            pairs[image] = found[0] if found else None
    if not any(pairs.values()):
        return {}
    unused = set(masks.values()).difference(pairs, pairs.values())
    warn_of_skipped(folder, list(unused), "not the mask of any image")
    return pairs


def cellpose_pictures(paths: Collection[Path]) -> set[Path]:
    """The masks and by-products of others among them, such as a_masks.png and a_flows.tif of a.tif or a_img.tif."""
    stems = {path.stem.removesuffix("_img") for path in paths}
    made = [path for path in paths if CELLPOSE_ENDING.search(path.stem)]
    return {path for path in made if CELLPOSE_ENDING.sub("", path.stem).removesuffix("_img") in stems}


def is_flat(path: Path) -> bool:
    """Whether a picture is made of even areas in few colours, as no photo is."""
    try:
        planes = read_planes(path)
    except BadFile:
        return False  # it is named when it is read
    rows = np.atleast_3d(planes.pixels if planes.alpha is None else planes.alpha)[::8]
    is_even = (rows[:, 1:] == rows[:, :-1]).all(2)
    channels = rows.shape[2]
    colours = np.unique(rows[:, ::8].reshape(-1, channels), axis=0)
    return is_even.mean() > 0.75 and (channels == 1 or len(colours) <= 256)


def without_labels(paths: list[Path], root: Path) -> list[Path]:
    """Leaves out pictures whose path below `root` has a word such as "mask", if they also look like labels."""
    stems = {path.stem for path in paths}
    suspects = collections.defaultdict(list)  # by folder, suffix and word
    for path in paths:
        name = "/".join(path.parts[len(root.parts) :]).lower()
        if path.stem.removesuffix("_gt") not in stems:  # a frame's ground truth, and not another picture's mask
            name = name.replace("_gt.", ".")
        if words := LABEL_WORD.findall(name):
            suspects[path.parent, path.suffix, words[-1]].append(path)
    labels = cellpose_pictures(paths)
    labels.update(path for path in paths if "Visualization" in path.parent.name)  # labelme's, painted over the photos
    for alike in suspects.values():
        if all(map(is_flat, alike[:: len(alike) // 4 + 1])):  # up to four stand for the rest
            labels.update(alike)
    warn_of_skipped(root, list(labels), "masks or label pictures, which this layout does not use")
    return [path for path in paths if path not in labels]


def list_photos(root: Path) -> list[Path]:
    """The pictures in `root` and below it, but for masks, label pictures and the previews of runs."""
    return without_labels(list_files(root, deep=True), root)
