"""Label pictures: telling them from photos, and reading the numbers that they hold."""

import collections
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from toolbox.formats.files import BadFile, by_stem, child, list_files, stem_of, warn_of_skipped
from toolbox.formats.images import read_ids, read_mask, read_planes
from toolbox.messages import warn_on_rank_0

MASK_ENDING = re.compile(r"(_cp)?_masks?$")  # of a mask's stem, after its image's
_CELLPOSE_ENDING = re.compile(r"_(cp_output|cellprob|flows|dP)$")  # of what Cellpose makes beside its masks
LABEL_WORD = re.compile(  # in a path in lower case
    r"(?<![a-z])(label|annot|segmentation|instance|panoptic|ground.?truth"
    r"|(mask|matte|alpha|trimap|seg|class|classe|gt|gtfine|gtcoarse)s?(?![a-z]))"
)


def is_mask(stem: str) -> bool:
    """Cellpose keeps masks, and pictures made from them, beside the images."""
    return bool(MASK_ENDING.search(stem) or _CELLPOSE_ENDING.search(stem))


def cellpose_pictures(paths: Collection[Path]) -> list[Path]:
    """Those that Cellpose made from another of them, such as a_flows.tif from a.tif. Its masks are not among them."""
    stems = {path.stem for path in paths}
    made = [path for path in paths if _CELLPOSE_ENDING.search(path.stem)]
    return [path for path in made if _CELLPOSE_ENDING.sub("", path.stem) in stems]


def pair_masks(folder: Path) -> dict[Path, Path | None]:
    """Each image's mask, in masks/ or instances/ or as <stem>_masks beside it. Empty if no image has one."""
    files = by_stem(list_files(child(folder, "images") or folder))
    images = {stem: path for stem, path in files.items() if not is_mask(stem)}
    masks = {stem: path for stem, path in files.items() if MASK_ENDING.search(stem)}
    if mask_folder := child(folder, "masks", "instances"):
        masks = by_stem(list_files(mask_folder))
    stems = sorted(masks, key=len, reverse=True)  # a_masks, which a person drew, replaces Cellpose's a_cp_masks
    masks = {MASK_ENDING.sub("", stem): masks[stem] for stem in stems}
    pairs = {image: masks.get(stem) or masks.get(stem.removesuffix("_img")) for stem, image in images.items()}
    used = set(pairs.values()) - {None}
    if not used:
        return {}
    if strays := [mask.name for mask in masks.values() if mask not in used]:
        warn_on_rank_0(f"{folder}: {len(strays)} mask(s) have no image of the same stem, such as {strays[0]}")
    return pairs


def _is_flat(path: Path) -> bool:
    """Whether a picture is made of even areas in few colours, as no photo is."""
    try:
        planes = read_planes(path)
    except BadFile:
        return False  # it is named when it is read
    values = planes.pixels
    if planes.alpha is not None and np.ptp(planes.alpha):
        values = planes.alpha
    rows = np.atleast_3d(values)[::8]
    is_even = (rows[:, 1:] == rows[:, :-1]).all(2)
    colours = np.unique(rows[:, ::8].reshape(-1, rows.shape[2]), axis=0)
    return is_even.sum() > 0.75 * is_even.size and (rows.shape[2] == 1 or len(colours) <= 256)


def without_labels(paths: list[Path], root: Path) -> list[Path]:
    """Leaves out pictures whose path below `root` has a word such as "mask", if they also look like labels."""
    start = len(root.parts)
    labels = {path for path in paths if "Visualization" in path.parent.name}  # labelme's, painted over the photos
    labels.update(cellpose_pictures(paths))
    suspects = collections.defaultdict(list)  # those of one folder, suffix and word are judged by the first
    for path in paths:
        if words := LABEL_WORD.findall("/".join(path.parts[start:]).lower()):
            suspects[path.parent, path.suffix, words[-1]].append(path)
    for alike in suspects.values():
        labels.update(alike if _is_flat(alike[0]) else [])
    warn_of_skipped(root, list(labels), "masks or label pictures, which this layout does not use")
    return [path for path in paths if path not in labels]


def list_photos(root: Path) -> list[Path]:
    """The pictures in `root` and below it, but for masks, label pictures and the previews of runs."""
    return without_labels(list_files(root, deep=True), root)


def unread_labels(root: Path) -> str:
    """For a folder in no known layout: a file that seems to hold labels, and what to do. Empty if there is none."""
    stems = {stem_of(path) for path in list_files(root, deep=True)}
    files = list_files(root, {".txt", ".xml", ".json", ".npy"}, deep=True)
    labels = [path for path in files if stem_of(path).removesuffix("_seg") in stems]
    labels += [path for path in files if path.suffix in (".json", ".xml")]
    labels += root.glob("Segmentation[CO]*")  # Pascal VOC's folders of classes and of objects
    if not labels:
        return ""
    advice = "export YOLO's or VOC's labels as COCO, with polygons or masks, and Cellpose's as <stem>_masks.png"
    return f"{labels[0].relative_to(root)} is not read; {advice}"


def look_up(values: np.ndarray, table: dict[int, int], path: Path) -> np.ndarray:
    """table[value] for each of the values that `path` holds."""
    keys = np.array(sorted(table))
    places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
    unknown = values[keys[places] != values]
    if unknown.size:
        problem = f"{path}: unknown label id {unknown[0]}"
        if unknown[0] > 65535:
            colour = tuple(int(unknown[0]).to_bytes(8, "little")[:3])
            problem += f", the colour {colour}; labels must hold ids, not colours"
        raise BadFile(problem)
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
    if is_between.any():
        # White on black, with greys that come in specks and not as objects, is a binary mask with soft edges.
        is_white = highest in (0xFF, 0xFFFF, 0xFFFFFF)
        if not is_white or is_between.sum() >= 4 * connected_parts(numbers * is_between).max():
            return numbers
    return connected_parts(numbers > highest / 2)


def holds_classes(instances: np.ndarray) -> bool:
    """In a map of classes, unlike one of instances, a few values each cover several separate parts."""
    values = len(np.unique(instances[instances > 0]))
    if not 0 < values <= 16:
        return False
    areas = np.bincount(connected_parts(instances).ravel())[1:]
    return (areas > areas.max() / 10).sum() >= 2 * values  # specks aside
