"""From instance numbers to the maps that a segmenter learns: interiors, depths, centres and offsets."""

import numpy as np

from toolbox.segments import find_rims

TOUCHING_WEIGHT = 5  # in the boundary loss, of a pixel where two instances meet


def teacher_targets(
    classes: np.ndarray, instances: np.ndarray, points: np.ndarray, rim: int, plain: bool = False
) -> dict:
    """At points [N, 2], given as (y, x). Unless `plain`, boundaries count only on and beside things."""
    height, width = classes.shape
    ys, xs = points.T
    steps = np.array([-rim, 0, rim])
    rows = (ys + steps[:, None, None]).clip(0, height - 1)  # [3, 1, N]
    columns = (xs + steps[:, None]).clip(0, width - 1)  # [3, N]
    around = instances.take(rows * width + columns).reshape(9, -1)
    own = instances[ys, xs]  # [N]: 0 on stuff, -1 if unknown
    beside_another = ((around > 0) & (around != own)).any(0)

    weight = np.zeros(len(points), np.float32)
    weight[own > 0] = 1
    weight[(own > 0) & beside_another] = TOUCHING_WEIGHT
    weight[(own == 0) & beside_another] = 1
    if plain:
        weight = (own >= 0).astype(np.float32)
    interior = (around == own).all(0)
    return {"classes": classes[ys, xs], "interior": interior.astype(np.float32), "weight": weight}


def relative_depths(instances: np.ndarray) -> np.ndarray:
    """Each pixel's distance from its instance's outline, as a share of the largest in that instance. 0 outside."""
    numbers = instances.clip(min=0)
    inside = (numbers > 0) & ~find_rims(np.pad(numbers, 1, "edge"))[1:-1, 1:-1]  # the picture's edge is no outline
    distances = np.where(numbers > 0, np.float32(0.5), 0)
    for ring in range(max(numbers.shape)):  # peel one off at a time
        if not inside.any():
            break
        distances += inside
        padded = np.pad(inside, 1, "edge")
        across = padded[:, :-2] & padded[:, 1:-1] & padded[:, 2:]
        down = padded[:, 1:-1] if ring % 2 else across  # a cross and a square in turn make nearly a disc
        inside = across[1:-1] & down[:-2] & down[2:]
    largest = np.full(numbers.max() + 1, 0.5, np.float32)
    np.maximum.at(largest, numbers.ravel(), distances.ravel())
    return distances / largest[numbers]


def student_targets(classes: np.ndarray, instances: np.ndarray, crop: tuple, sigma: int) -> dict:
    """In the crop: a peak at each instance's centre of mass, and each pixel's way there as (dy, dx) in sigmas."""
    numbers = instances.clip(min=0)
    places = np.indices(instances.shape)  # [2, H, W]: y and x
    areas = np.bincount(numbers.ravel())
    sums = np.stack([np.bincount(numbers.ravel(), axis.ravel()) for axis in places])
    centres = sums / areas.clip(min=1)  # [2, instances + 1], of the whole view: the crop does not move them

    numbers = numbers[crop]
    places = places[:, *crop]
    ys = places[0, :, :1]  # [h, 1]
    xs = places[1, :1]  # [1, w]
    heat = np.zeros(numbers.shape, np.float32)
    for number in np.setdiff1d(numbers, [0]):
        y, x = centres[:, number].round()
        down = np.exp(-((ys - y) ** 2) / (2 * sigma**2), dtype=np.float32)
        across = np.exp(-((xs - x) ** 2) / (2 * sigma**2), dtype=np.float32)
        np.maximum(heat, down * across, out=heat)
    offsets = ((centres[:, numbers] - places) / sigma).astype(np.float32)
    return {"classes": classes[crop].copy(), "instances": instances[crop].copy(), "centre": heat, "offset": offsets}
