"""A panoptic label in memory: categories, and the segments of one image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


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


def components(values: np.ndarray) -> np.ndarray:
    """Number the 4-connected regions of equal value from 0."""
    from skimage.measure import label

    return label(values.astype(np.int64), background=int(values.min()) - 1, connectivity=1) - 1


def from_maps(classes: np.ndarray, instances: np.ndarray, is_thing: np.ndarray) -> Panoptic:
    """One segment for each class of stuff and each instance. Thing pixels without an instance are a crowd."""
    is_thing = np.append(is_thing, False)  # void is -1, which picks the appended False
    instances = np.where(is_thing[classes], instances, 0)  # stuff has no instances
    keys = (classes.astype(np.int64) + 1) * 2**32 + instances  # one number for each (class, instance); void is 0

    flat = keys.ravel()
    starts_run = np.append(True, flat[1:] != flat[:-1])  # far fewer to sort than there are pixels
    segment_keys = np.union1d(flat[starts_run], [0])
    segment_classes = segment_keys // 2**32 - 1
    has_no_instance = segment_keys % 2**32 == 0
    ids = np.searchsorted(segment_keys, keys).astype(np.int32)
    return Panoptic(ids, segment_classes, crowd=is_thing[segment_classes] & has_no_instance)
