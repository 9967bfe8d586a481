"""Panoptic quality and mean IoU, by panopticapi's rules."""

import numpy as np

from toolbox.messages import say
from toolbox.segments import Category, Panoptic, thing_flags


def count_matches(guess: Panoptic, truth: Panoptic) -> dict[int, list[float]]:
    """For each class: the summed IoU of its matches, TP, FP, FN, and its pixels' intersection and union."""
    # Only the pairs of segments that overlap are listed, so memory is linear in their number.
    pairs, overlap = np.unique(truth.ids.astype(np.int64) * len(guess.classes) + guess.ids, return_counts=True)
    of_truth, of_guess = np.divmod(pairs, len(guess.classes))  # each pair's two segments; 0 is void
    true_area = np.bincount(of_truth, overlap, len(truth.classes))
    guessed_area = np.bincount(of_guess, overlap, len(guess.classes))
    on_void = np.bincount(of_guess, overlap * (of_truth == 0), len(guess.classes))  # a guess is not blamed for these
    unions = true_area[of_truth] + guessed_area[of_guess] - overlap - on_void[of_guess]
    iou = overlap / unions.clip(min=1)
    matched = (truth.classes[of_truth] == guess.classes[of_guess]) & (iou > 0.5) & ~truth.crowd[of_truth]
    has_match = np.bincount(of_guess, matched, len(guess.classes)) > 0

    counts = {}
    present = set(truth.classes[true_area > 0]) | set(guess.classes[guessed_area > 0])
    for kind in present - {-1}:
        true = (truth.classes == kind) & (true_area > 0)
        guessed = (guess.classes == kind) & (guessed_area > 0)
        last_crowd = np.flatnonzero(true & truth.crowd)[-1:]  # panopticapi counts no other
        on_crowd = np.bincount(of_guess, overlap * np.isin(of_truth, last_crowd), len(guess.classes))
        excused = on_void + on_crowd > guessed_area / 2
        false = guessed & ~has_match & ~excused
        summed_iou = iou[matched & true[of_truth]].sum()
        hits = (guessed & has_match).sum()
        missed = (true & ~truth.crowd).sum() - hits
        both = overlap[true[of_truth] & guessed[of_guess]].sum()
        either = true_area[true].sum() + (guessed_area - on_void)[guessed].sum() - both
        figures = (summed_iou, hits, false.sum(), missed, both, either)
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


def say_outcome(counts: list[dict], categories: list, void: float) -> None:
    """The scores in a user's terms. `void` is the share of the pixels that the answers left in no segment."""
    is_thing = thing_flags([Category(*category) for category in categories])
    of_things = [values for image_counts in counts for kind, values in image_counts.items() if is_thing[kind]]
    _, hits, false, missed, _, _ = sum(of_things, np.zeros(6))
    if of_things:
        say(f"found {hits:.0f} of the {hits + missed:.0f} labelled objects, and {false:.0f} that match no label")
    if void > 0.5:
        say(f"warning: {void:.0%} of the pixels came out void; lower --min_confidence or --min_area, or train longer")
