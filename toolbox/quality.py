"""Panoptic quality and mean IoU, by panopticapi's rules."""

import math

import numpy as np

from toolbox.segments import Category, Panoptic, thing_flags


def count_matches(guess: Panoptic, truth: Panoptic) -> dict[int, list[float]]:
    """For each class: the summed IoU of its matches, TP, FP, FN, and its pixels' intersection and union."""
    shape = (len(truth.classes), len(guess.classes))
    pairs = truth.ids.astype(np.int64) * shape[1] + guess.ids
    overlap = np.bincount(pairs.ravel(), minlength=math.prod(shape)).reshape(shape)  # pixels; row 0 is void
    true_area = overlap.sum(1)
    guessed_area = overlap.sum(0)
    unions = true_area[:, None] + guessed_area - overlap - overlap[0]  # a guess is not blamed for covering void
    iou = overlap / unions.clip(min=1)
    matched = (truth.classes[:, None] == guess.classes) & (iou > 0.5) & ~truth.crowd[:, None]

    counts = {}
    present = set(truth.classes[true_area > 0]) | set(guess.classes[guessed_area > 0])
    for kind in present - {-1}:
        true = (truth.classes == kind) & (true_area > 0)
        guessed = (guess.classes == kind) & (guessed_area > 0)
        last_crowd = np.flatnonzero(true & truth.crowd)[-1:]  # panopticapi counts no other
        excused = overlap[[0, *last_crowd]].sum(0) > guessed_area / 2  # mostly on void or on that crowd
        false = guessed & ~matched.any(0) & ~excused
        missed = true & ~truth.crowd & ~matched.any(1)
        both = overlap[true][:, guessed].sum()
        either = true_area[true].sum() + overlap[1:, guessed].sum() - both
        summed_iou = (iou * matched)[true].sum()
        hits = matched[true].sum()
        figures = (summed_iou, hits, false.sum(), missed.sum(), both, either)
        counts[int(kind)] = [float(figure) for figure in figures]
    return counts


def mean_percent(values: np.ndarray) -> float:
    return float(100 * values.sum() / max(len(values), 1))


def panoptic_quality(counts: list[dict], categories: list) -> dict:
    """PQ, SQ, RQ and mIoU from each image's `count_matches`. A mean is over the classes that occur."""
    categories = [Category(*category) for category in categories]
    totals = np.zeros((len(categories), 6))
    for image_counts in counts:
        for kind, values in image_counts.items():
            totals[kind] += values
    summed_iou, hits, false, missed, both, either = totals.T  # each [classes]
    cases = hits + false / 2 + missed / 2
    by_class = {
        "pq": summed_iou / cases.clip(min=0.5),
        "sq": summed_iou / hits.clip(min=1),
        "rq": hits / cases.clip(min=0.5),
        "iou": both / either.clip(min=1),
    }
    per_class = {}
    for kind in np.flatnonzero(cases + either):
        per_class[categories[kind].name] = {key: float(100 * values[kind]) for key, values in by_class.items()}

    occurs = cases > 0
    is_thing = thing_flags(categories)
    return {
        "pq": mean_percent(by_class["pq"][occurs]),
        "sq": mean_percent(by_class["sq"][occurs]),
        "rq": mean_percent(by_class["rq"][occurs]),
        "miou": mean_percent(by_class["iou"][either > 0]),
        "pq_things": mean_percent(by_class["pq"][occurs & is_thing]),
        "pq_stuff": mean_percent(by_class["pq"][occurs & ~is_thing]),
        "per_class": per_class,
    }
