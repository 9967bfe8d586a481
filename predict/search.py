"""The search that aligns two whole photos with a matcher of patches: link, propose, grow, polish.

The features bear a turn of 25 degrees, a zoom of 1.4 and a tilt of 2, so the search looks at one photo in views that
lie twice that turn and zoom apart, and compares every cell of each with every cell of the other photo.
A cell is one position of a feature map, a link is a pair of cells that are mutual nearest neighbours, and a guess's
support is its inliers. Views, `near` and `far` are as in views.py.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import models
from data import turn_by
from models import Matcher, constant, fit_homography, invert, pixel_grid, project, within
from predict import views
from predict.views import Pyramid, shared_points, side_of, stretch, view_at, whole_cells

TURNS = range(0, 360, 45)  # degrees
# One photo's side and turns, the other's sides, and whether the photos also swap. A side is the root of a photo's area
# in a view, in pixels. Cheapest first.
STAGES = [
    (224, TURNS[:1], [224], False),  # panoramas, bursts
    (224, TURNS[1:], [224], False),  # any turn
    (448, TURNS, [448], False),  # an object that is small in both, or a narrow overlap
    (128, TURNS, [224, 448, 800], True),  # zooms of 2 to 6, and one photo as a small part of the other
    (448, TURNS, [800], True),  # a zoom of 2 on nothing but fine detail, such as writing
]
PLAUSIBLE = 0.3  # the confidence from which a guess counts as a match, and an answer is `ok`
HOPELESS = 0.15  # below this confidence, the identity is returned
DOUBTFUL = 1.5  # pixels: an answer with a larger expected error is not plausible
FEWEST = 8  # matches from which a homography is fitted
MANY_LINKS = 50  # more than chance gives, so worth a second try
CHECKED_SIDE = 160  # pixels: the view on which a guess is grown and judged
FINE_SIDE = 400  # pixels: the view for that second try
WHOLE_SIDE = 256  # pixels: the view on which polishing begins; finer ones are tiles
TILE = 144  # pixels
BOX = 12  # pixels: the squares of a tile that each give one match
ALIKE = 1 / 3  # a smaller share of the boxes may look alike by chance, as between modalities


class Alignment(NamedTuple):
    H: np.ndarray  # [3, 3] from pixel (x, y, 1) of the image to the target, as in OpenCV
    confidence: float  # 0..1
    ok: bool


class Cells(NamedTuple):
    """What one view of a photo shows."""

    to_photo: Tensor  # [1, 3, 3] from the view's pixels
    points: Tensor  # [N, 2] in the view
    features: Tensor  # [N, C]


class Guess(NamedTuple):
    H: Tensor  # [1, 3, 3] from the near photo to the far one
    support: Tensor  # [N, 2]: the points of the near photo that agree with H
    confidence: float = 0.0  # the share of the cells around them that agree
    area: float = 0.0  # of the cells that agree, in pixels of the near photo


class Evidence(NamedTuple):
    """Matches between two photos, in their own pixels."""

    points: Tensor  # [N, 2] in the near photo
    targets: Tensor  # [N, 2] in the far photo
    precision: Tensor  # [N, 2, 2]: the inverse of each match's covariance, in the near photo


def is_tame(H: Tensor, points: Tensor, limit: float) -> bool:
    """Does H keep the area at each point within that factor, and unmirrored?"""
    scales = views.area_scales(H, points)
    return bool(((scales > 1 / limit) & (scales < limit)).all())


def unproven(confidence: float) -> float:
    """The confidence of an answer which fits, but may still be wrong. It is never `ok`."""
    return min(confidence, 0.9 * PLAUSIBLE)


# ---- Link and propose


def cells_in_view(model: Matcher, photo: Pyramid, side: float, turn: int) -> Cells:
    """The features of the whole photo in one view, without the empty corners that a turn leaves."""
    linear = turn_by(turn) * side / side_of(photo.size)  # photo to view
    extent = np.array(photo.size[::-1])
    width, height = whole_cells(*np.abs(linear) @ extent)
    to_view = np.eye(3)
    to_view[:2, :2] = linear
    middle = (np.array([width, height]) - 1) / 2
    to_view[:2, 2] = middle - linear @ (extent - 1) / 2  # the photo's middle goes to the view's
    to_photo = torch.tensor(np.linalg.inv(to_view)[None], device=photo.device)

    image = photo.look(to_photo, (height, width))
    maps = model.encode(models.even_contrast(image), 8)[8]
    points = models.cell_centres(maps, 8)
    (shown,) = within(project(to_photo, points), photo.size) & views.shows_detail(image, 8)
    shown[len(shown) // 2] = True  # never none, even of a photo one pixel wide
    features = maps[0].flatten(1).T[shown]
    features = F.normalize(features - features.mean(0), dim=1)
    return Cells(to_photo, points[0, shown], features.T.contiguous().T)  # stored as `link` reads them


def _turn_cells(cells: Cells) -> Cells:
    """What a matcher that TURNS would see a quarter turn further."""
    turn = constant([[[0, -1, 0], [1, 0, 0], [0, 0, 1]]], cells.to_photo)
    turn[0, 0, 2] = cells.points[:, 1].max() + 3.5  # back into the view, onto the centres of cells
    features = cells.features.roll(-cells.features.shape[1] // 4, 1)
    points = project(turn, cells.points)[0].float()
    return Cells(cells.to_photo @ turn.inverse(), points, features)


def link(near: Cells, far: Cells, step: int = 8) -> tuple[Tensor, Tensor, Tensor]:
    """Find the cells of two views that are each other's nearest neighbour, among near ones `step` pixels apart.

    Returns their points [M, 2] in each view, and the largest clusters [3, M] of links that lie and move together.
    """
    taken = ((near.points - near.points[0]) % step == 0).all(1)
    columns = far.features.T.contiguous()
    far_best = columns.new_full((len(far.points),), -1)
    bests = []
    partners = []
    for rows in near.features[taken].split(128):  # so that the similarities stay in the processor's cache
        similarity = rows @ columns
        far_best = far_best.maximum(similarity.amax(0))
        bests.append(similarity.amax(1))
        on_cpu = similarity.device.type == "cpu"  # where numpy's argmax is eight times faster
        partners.append(torch.from_numpy(similarity.numpy().argmax(1)) if on_cpu else similarity.argmax(1))
    best = torch.cat(bests)
    partner = torch.cat(partners)
    mutual = (best == far_best[partner]).nonzero()[:, 0]
    kept = mutual[best[mutual].argsort(descending=True)[:400]]  # all pairs of them are compared below
    points = near.points[taken][kept]
    moved = far.points[partner[kept]]

    # The two views are nearly alike, so true links that lie close together have nearly the same shift.
    apart = torch.cdist(points, points)  # [M, M] pixels
    differ = torch.cdist(moved - points, moved - points)
    allies = ((apart < 56) & (differ < 6 + 0.4 * apart)).float()
    free = allies.new_ones(len(kept))  # 1 for the links that are in no cluster yet
    clusters = []
    for _ in range(3):
        cluster = allies[(allies @ free).argmax()] * free
        free = free - cluster
        clusters.append(cluster > 0)
    return points, moved, torch.stack(clusters)


def propose(near: Cells, far: Cells) -> Guess | None:
    """Spread each cluster's homography to the links that fit it. The one that gathers most wins."""
    points, moved, inliers = link(near, far)
    size = max(points.max().item(), moved.max().item())
    copies = points.expand(len(inliers), -1, -1)  # one for each cluster
    for tolerance in (12, 12, 10, 8):  # pixels
        H = fit_homography(copies, moved, size, inliers.double(), stiffness=0.1)
        inliers = (project(H, points) - moved).norm(dim=2) < tolerance
    winner = inliers.sum(1).argmax()
    H = H[winner][None]
    support = points[inliers[winner]]
    if len(support) < FEWEST or not is_tame(H, support, 8):
        return None
    return Guess(far.to_photo @ H @ near.to_photo.inverse(), project(near.to_photo, support)[0])


def guesses_by_stage(model: Matcher, first: Pyramid, second: Pyramid, stages: list) -> Iterator[list[Guess]]:
    """For each of some STAGES, the two guesses from `first` to `second` that most links support."""

    @functools.cache
    def cells(photo: Pyramid, side: int, turn: int) -> Cells:
        if model.TURNS and turn >= 90:
            return _turn_cells(cells(photo, side, turn - 90))
        return cells_in_view(model, photo, side, turn)

    def promise(pair: tuple[Pyramid, Cells, Cells]) -> int:
        _, _, clusters = link(*pair[1:], step=16)  # neighbours see much the same, so every other one tells enough
        return int(clusters[0].sum())

    for side, turns, far_sides, both_ways in stages:
        pairs = []
        for near, far in [(first, second), (second, first)] if both_ways else [(first, second)]:
            for turn, far_side in itertools.product(turns, far_sides):
                if far_side <= max(2 * side_of(far.size), WHOLE_SIDE):  # more shows no more
                    pairs.append((near, cells(near, side, turn), cells(far, far_side, 0)))
        if len(pairs) > 3:
            pairs = heapq.nlargest(3, pairs, key=promise)
        guesses = []
        for near, near_cells, far_cells in pairs:
            guess = propose(near_cells, far_cells)
            if guess and near is first:
                guesses.append(guess)
            elif guess:
                guesses.append(Guess(guess.H.inverse(), project(guess.H, guess.support)[0]))
        yield heapq.nlargest(2, guesses, key=lambda guess: len(guess.support))


def match_frames(model: nn.Module, near: Pyramid, far: Pyramid, size: int) -> Guess:
    """What any estimator makes of the two whole frames, each squeezed into one patch."""
    patch = (size, size)
    fixed = near.squeezed(patch)
    moving = far.squeezed(patch)
    H = model(fixed, moving)[-1].H
    corners = models.corners_of(fixed)
    confidence = views.likeness(fixed, models.warp(moving, H, patch, "border"))
    if not is_tame(H, corners[0], math.inf):  # the horizon crosses the image
        confidence = 0.0
    to_near = stretch(patch, near.size, near.device)
    to_far = stretch(patch, far.size, far.device)
    return Guess(to_far @ H @ to_near.inverse(), project(to_near, corners)[0], confidence)


def all_guesses(model: Matcher, first: Pyramid, second: Pyramid, size: int, quick: bool) -> Iterator[Guess]:
    stages = guesses_by_stage(model, first, second, STAGES)
    for guesses in itertools.islice(stages, 2):  # upright, and turned
        yield from guesses

    # Guesses that need no distinctive cell, only photos that differ by a shift: tiles, scans, stars.
    extent = np.maximum(first.size, second.size).tolist()
    for H in views.best_shifts(first, second, views.identity(first.device), extent):
        overlap = shared_points(H, first.size, second.size)
        if len(overlap) >= MANY_LINKS:  # these points stand in for links
            yield Guess(H, overlap)
    if not quick:
        yield match_frames(model, first, second, size)  # needs none either, only frames that are nearly alike
        yield from itertools.chain.from_iterable(stages)


# ---- Grow


def view_around(
    support: Tensor, size: Sequence[int], side: float, margin: float = 0.2
) -> tuple[Tensor, tuple[int, int]]:
    """A view of about side x side pixels, and its size. It shows the points and a margin, within a photo of `size`."""
    low, high = support.aminmax(dim=0)
    rim = margin * side_of((high - low).tolist()) + 1  # pixels
    low = (low - rim).clamp(min=-0.5)
    high = torch.minimum(high + rim, constant(size[::-1], high) - 0.5)
    extent = (high - low).clamp(min=1)
    lengths = extent.tolist()
    width, height = whole_cells(*(length * side / side_of(lengths) for length in lengths))
    return view_at(low[None], extent / constant([width, height], extent)), (height, width)


def fit_evidence(H: Tensor, evidence: Evidence, size: int, anchors: Evidence | None = None) -> Tensor:
    """Improve H by Cauchy reweighting. It starts from H, so that it stays on an object that most matches miss.

    `anchors` hold H in place at their points, which tells wherever the evidence says little.
    """
    if len(evidence.points) < FEWEST:
        return H
    points = evidence.points
    moved = project(invert(H), evidence.targets)[0]
    if anchors is None:
        anchors = Evidence(*(part[:0] for part in evidence))
    sources = torch.cat([points, anchors.points])[None]
    goals = torch.cat([moved, anchors.points])[None]
    fitted = points
    for _ in range(3):
        miss = fitted - moved
        surprise = (miss[..., None] * evidence.precision * miss[:, None]).sum((1, 2))  # Mahalanobis, squared
        trust = 1 / (1 + surprise / (2 * surprise.median().clamp(min=1)))
        weight = torch.cat([trust[:, None, None] * evidence.precision, anchors.precision])
        change = fit_homography(sources, goals, size, weight[None])
        fitted = project(change, points)[0]
    return H @ change if is_tame(change, points, 4) else H


def match_cells(
    model: Matcher, near: Pyramid, far: Pyramid, H: Tensor, view: Tensor, size: tuple[int, int], stride: int
) -> tuple[Evidence, Tensor]:
    """One round of the matcher in a view of `near`. Also gives which of the matches [N] are the ones that H gives."""
    start = H @ view
    images = torch.cat([near.look(view, size), far.look(start, size)])
    fixed, moving = model.encode(models.even_contrast(images), stride)[stride].chunk(2)
    found = model.compare(fixed, moving, start, far.size, stride)
    back = model.compare(moving, fixed, start, far.size, stride)
    offsets = (found.offsets - back.offsets) / 2  # what pulls both ways alike, such as an edge of the view, cancels
    seen = (found.inside > 0) & views.shows_detail(images, stride).all(0)
    variance = view.det() * (2 * found.log_scales[seen]).exp()
    evidence = Evidence(
        points=project(view, found.cells)[seen],
        targets=project(start, found.cells + offsets)[seen],
        precision=torch.eye(2, device=H.device) / variance[:, None, None],
    )
    agrees = seen & (found.logits.argmax(2) == found.logits.shape[2] // 2)
    as_map = agrees.view_as(fixed[:, 0]).float()
    in_square = F.avg_pool2d(as_map, 3, stride=1, padding=1, divisor_override=1)  # how many of 3x3 agree
    return evidence, (agrees & (in_square.flatten(1) >= 4))[seen]  # lone cells agree by chance


def grow(model: Matcher, near: Pyramid, far: Pyramid, guess: Guess, side: int, strides: Sequence[int]) -> Guess:
    """Match around a guess's support, refit it, and take the cells that agree as its support; once for each stride."""
    for stride in strides:
        view, size = view_around(guess.support, near.size, side)
        cells, agrees = match_cells(model, near, far, guess.H, view, size, stride)
        cell_area = stride**2 * view.det().item()  # in the near photo's pixels
        support = cells.points[agrees]
        if len(support) < FEWEST:
            return guess._replace(confidence=0.0, area=0.0)

        # Chance makes small clumps, so support is weighed against the cells in its extent, or a third of the view.
        from_middle = cells.points - support.mean(0)
        spread = support.T.cov() + cell_area * torch.eye(2, device=support.device) / 12
        in_extent = (from_middle @ spread.inverse() * from_middle).sum(1) < 2**2  # two standard deviations
        cells_of_view = (min(side, CHECKED_SIDE) / stride) ** 2
        confidence = len(support) / max(int(in_extent.sum()), len(support), cells_of_view / 3)
        H = fit_evidence(guess.H, cells, max(near.size))
        guess = Guess(H, support, confidence, len(support) * cell_area)
        if confidence < HOPELESS / 2:
            break
    return guess


# ---- Polish


def tile_views(support: Tensor, pixel: float, size: Sequence[int]) -> Tensor:
    """Up to 12 tiles that spread evenly over the supporting points: k-means, started from points that lie far apart."""
    span = TILE * pixel
    centres = support[:1]
    while len(centres) < 12:
        gap, farthest = torch.cdist(support, centres, p=math.inf).amin(1).max(0)
        if gap < span / 2:
            break
        centres = torch.cat([centres, support[farthest][None]])
    for _ in range(4):
        nearest = torch.cdist(support, centres).argmin(1)
        members = F.one_hot(nearest, len(centres)).T.double()  # [T, N]
        centres = members @ support / members.sum(1, keepdim=True).clamp(min=1)
    last_corner = (constant(size[::-1], support) - span).clamp(min=0)
    corners = torch.minimum((centres - span / 2).clamp(min=0), last_corner)
    return view_at(corners.round() - 0.5, pixel)


def box_slopes(photo: Pyramid, tiles: Tensor) -> Tensor:
    """[T, boxes, 3, BOX * BOX]: the grey levels in each box and their slopes along x and y, free of gain and offset."""
    rim = constant(models.zoom_and_shift(1, -2, -2), tiles)  # the blur and the slopes each use up a pixel
    grey = photo.look(tiles @ rim, (TILE + 4, TILE + 4)).mean(1)
    for axis in (1, 2):  # a binomial blur
        before, here, after = grey.unfold(axis, 3, 1).unbind(3)
        grey = (before + 2 * here + after) / 4
    along_y, along_x = torch.gradient(grey, dim=(1, 2))
    planes = torch.stack([grey, along_x, along_y], 1)[..., 1:-1, 1:-1]  # [T, 3, TILE, TILE]
    boxes = planes.unfold(2, BOX, BOX).unfold(3, BOX, BOX)  # [T, 3, rows, columns, BOX, BOX]
    boxes = boxes.movedim(1, 3).flatten(4).flatten(1, 2)
    boxes = boxes - boxes.mean(3, keepdim=True)
    variance = boxes[:, :, :1].square().mean(3, keepdim=True)
    return boxes / (variance + 1e-7).sqrt()


def match_boxes(fixed: Tensor, near: Pyramid, far: Pyramid, H: Tensor, tiles: Tensor) -> tuple[Evidence, float]:
    """Lucas-Kanade in each box of the tiles, given their `box_slopes` in `near`. It reaches only a pixel or two.

    Returns the matches of the boxes that look alike in both photos, and their share of those that show anything.
    """
    starts = H @ tiles
    moving = box_slopes(far, starts)
    difference = fixed[:, :, :1] - moving[:, :, :1]  # [T, boxes, 1, BOX * BOX]
    slopes = (fixed[:, :, 1:] + moving[:, :, 1:]) / 2  # [T, boxes, 2, BOX * BOX]
    identity = torch.eye(2, dtype=torch.float64, device=H.device)
    structure = (slopes @ slopes.mT).double() + 0.1 * identity  # invertible even along a straight edge
    pull = (slopes * difference).sum(3, keepdim=True).double()
    spread = invert(structure)
    shifts = spread @ pull  # [T, boxes, 2, 1] pixels
    explained = (shifts * pull).sum((2, 3))
    unexplained = (difference.square().sum((2, 3)) - explained) / BOX**2  # 0 if alike, 2 if unrelated
    noise = 4 * unexplained[..., None, None]  # after the blur, four pixels count as one
    covariance = noise * spread + 0.03**2 * identity  # interpolation itself errs by that many pixels

    across = TILE // BOX
    centres = (pixel_grid(across, across, H).view(1, -1, 2) + 0.5) * BOX - 0.5
    shown = fixed[:, :, 0].square().mean(2) > 0.9  # not blank
    shown &= moving[:, :, 0].square().mean(2) > 0.9
    for signs in itertools.product((-1, 1), repeat=2):
        corner = constant(signs, H) * BOX / 2
        shown &= within(project(tiles, centres + corner), near.size)
        shown &= within(project(starts, centres + corner), far.size)
    usable = shown & (unexplained < 0.5)
    evidence = Evidence(
        points=project(tiles, centres)[usable],
        targets=project(starts, centres + shifts[..., 0])[usable],
        precision=invert(covariance[usable] * tiles[0].det()),
    )
    return evidence, len(evidence.points) / max(int(shown.sum()), 1)


def expected_error(evidence: Sequence[Evidence], places: Tensor, size: int) -> float:
    """The largest standard deviation at places [N, 2] of a homography fitted to the evidence, in the near photo."""
    points, _, precision = (torch.cat(parts) for parts in zip(*evidence))
    both = torch.cat([points, places])[None]
    x, y = (2 * both / size - 1).unbind(-1)
    slopes = models.equations(x, y, x, y)[0].unflatten(1, (2, -1))  # [8, 2, N]: of each point by each unknown
    known, asked = slopes.permute(2, 1, 0).split([len(points), len(places)])
    information = (known.mT @ precision @ known).sum(0)  # [8, 8]
    variances = (asked @ invert(information) * asked).sum((1, 2))
    return variances.abs().max().sqrt().nan_to_num(math.inf).item()


def polish(model: Matcher, near: Pyramid, far: Pyramid, guess: Guess, side: int) -> tuple[Tensor, float]:
    """Refine on one view of the shared region, and then on ever finer tiles, down to the coarser photo's pixels.

    Returns H and its expected error anywhere in the overlap, in those pixels.
    """
    H = guess.H
    size = max(near.size)
    view, view_size = view_around(guess.support, near.size, side)
    cells, _ = match_cells(model, near, far, H, view, view_size, 4)
    H = fit_evidence(H, cells, size)
    anchors = cells._replace(precision=cells.precision / 50)  # neighbouring cells share their errors

    coarsest = view.det().sqrt().item()  # all three in the near photo's pixels
    pixel = coarsest
    area_scale = views.area_scales(H, guess.support).abs().median().item()
    finest = max(area_scale**-0.5, 1)
    finer = 3.5  # from one scale of tiles to the next
    for _ in range(max(math.ceil(math.log(pixel / finest, finer)), 1)):
        pixel = max(pixel / finer, finest)
        tiles = tile_views(guess.support, pixel, near.size)
        fixed = box_slopes(near, tiles)
        for _ in range(3):
            boxes, alike = match_boxes(fixed, near, far, H, tiles)
            H = fit_evidence(H, boxes, size, anchors)

    overlap = torch.cat([shared_points(H, near.size, far.size), guess.support])
    error = expected_error([anchors, boxes], overlap, size) / finest
    if alike < ALIKE:  # these boxes claim a precision that they lack, so the cells must also suffice alone
        error = max(error, expected_error([anchors], overlap, size) / max(coarsest, finest))
    return H, error


# ---- Choose among the guesses


def _rival(H: Tensor, near: Pyramid, far: Pyramid) -> Tensor | None:
    """Another answer that fits about as well as H, or better: the next row of a form, or the next tile of a floor."""
    return next(iter(views.best_shifts(near, far, H, near.size, fraction=0.8)), None)


def merit(guess: Guess) -> tuple[float, float]:
    """Width counts, as one window of a house also matches the next. So does confidence, as chance can be wide too."""
    return min(guess.confidence, PLAUSIBLE), guess.area * guess.confidence**3


def is_sure(guess: Guess, near: Pyramid, far: Pyramid) -> bool:
    """Does the guess explain so much of the overlap that it claims, that no other need be tried?"""
    back = invert(guess.H)
    of_near = len(shared_points(guess.H, near.size, far.size)) / views.GRID**2  # the overlap's share of each photo
    of_far = len(shared_points(back, far.size, near.size)) / views.GRID**2
    is_explained = guess.area >= 0.2 * of_near * math.prod(near.size)
    return guess.confidence >= 2 * PLAUSIBLE and is_explained and max(of_near, of_far) >= 0.05


def _finish(model: Matcher, near: Pyramid, far: Pyramid, guess: Guess, side: int) -> tuple[Tensor, float]:
    """Grow a guess until it fits well and its support stops widening, and polish it. Gives H and a confidence."""
    for _ in range(4):
        area = guess.area
        fine = grow(model, near, far, guess, side, (4,))  # the fine cells fit better, and the coarse ones judge better
        H = fine.H
        judged = grow(model, near, far, guess._replace(H=H), side, (8,))
        guess = judged._replace(H=H)
        if guess.confidence < HOPELESS:
            return H, guess.confidence
        if guess.area <= 1.05 * area and fine.confidence >= 2 * PLAUSIBLE:
            break
    H, error = polish(model, near, far, guess, max(side, WHOLE_SIDE))
    if DOUBTFUL / 3 < error < 10 * DOUBTFUL:  # few boxes look alike, so the network must look closer
        H, error = polish(model, near, far, guess._replace(H=H), FINE_SIDE)
    if error > DOUBTFUL:  # right where it is supported, but that leaves much of the overlap open
        return H, unproven(guess.confidence)
    return H, guess.confidence


def match_photos(model: Matcher, first: Pyramid, second: Pyramid, size: int, quick: bool) -> tuple[Tensor, float]:
    """H [1, 3, 3] from the pixels of `first` to those of `second`, and a confidence in 0..1."""
    tried = []  # each grown guess, and the side of the view that it was grown on
    for guess in all_guesses(model, first, second, size, quick):
        side = CHECKED_SIDE
        grown = grow(model, first, second, guess, side, (8, 8))
        has_many_links = len(guess.support) >= MANY_LINKS
        if has_many_links and not is_sure(grown, first, second):  # on detail too fine for that view?
            finer = grow(model, first, second, guess, FINE_SIDE, (8, 8))
            if finer.confidence >= PLAUSIBLE and merit(finer) > merit(grown):
                side = FINE_SIDE
                grown = finer
        if is_sure(grown, first, second):
            tried = [(grown, side)]
            break
        tried.append((grown, side))
    if not tried:
        return stretch(first.size, second.size, first.device), 0.0
    best, side = max(tried, key=lambda entry: merit(entry[0]))
    H, confidence = _finish(model, first, second, best, side)
    if confidence < PLAUSIBLE or (rival := _rival(H, first, second)) is None:
        return H, confidence

    rival, rivals_confidence = _finish(model, first, second, best._replace(H=rival), side)
    if rivals_confidence < PLAUSIBLE:  # such as dust on the sensor
        return H, confidence
    if _rival(rival, first, second) is None:  # it is clearly the better one
        return rival, rivals_confidence
    return H, unproven(confidence)


def estimate(model: nn.Module, near: Pyramid, far: Pyramid, size: int, quick: bool) -> tuple[Tensor, float]:
    """H and a confidence from any estimator that was trained on patches of that size."""
    if not isinstance(model, Matcher):  # a regressor sees one view of each
        H, _, confidence, _ = match_frames(model, near, far, size)
        return H, confidence if _rival(H, near, far) is None else unproven(confidence)
    near_points = views.enlarged_points(near)
    far_points = near_points and views.enlarged_points(far)
    if near_points and far_points:
        H, confidence = match_photos(model, near_points, far_points, size, quick=True)
        if confidence >= PLAUSIBLE:
            return H, confidence
    return match_photos(model, near, far, size, quick)


def is_mirrored(model: nn.Module, near: Pyramid, far: Pyramid, H: Tensor, size: int) -> bool:
    """Does the overlap fit better mirrored? Much of a face or a house also fits its own mirror image."""
    in_near = project(H.inverse(), views.grid_over(far.size, H.device))[0]  # in case the far photo is a speck
    in_near = in_near[within(in_near, near.size)]
    overlap = torch.cat([shared_points(H, near.size, far.size), in_near])
    if len(overlap) < FEWEST:
        return False
    in_far = project(H, overlap)[0]
    extents = [points.amax(0) - points.amin(0) for points in (overlap, in_far)]
    side = min(WHOLE_SIDE, *(side_of(extent.tolist()) for extent in extents))  # no finer than either photo
    view, view_size = view_around(overlap, near.size, side, margin=0)
    fixed = near.look(view, view_size)
    pixels = pixel_grid(*view_size, H).view(1, -1, 2)

    def misfit(to_far: Tensor) -> float:
        seen = within(project(to_far, pixels), far.size)
        if seen.float().mean() <= 0.2:
            return 1
        return 1 - abs(views.likeness(fixed, far.look(to_far, view_size), seen))

    # What is wholly symmetric counts as not mirrored, and two poor fits, as between modalities, decide nothing.
    to_beat = min(0.9 * misfit(H @ view) - 0.005, 0.7)
    if to_beat <= 0:
        return False
    flip = constant([[[-1, 0, view_size[1] - 1], [0, 1, 0], [0, 0, 1]]], H)
    mirror = H @ view @ flip
    first = Pyramid(models.to_image(fixed), H.device)
    second = Pyramid(models.to_image(far.look(mirror, view_size)), H.device)
    if not isinstance(model, Matcher):
        return misfit(mirror @ match_frames(model, first, second, size).H) < to_beat
    (guesses,) = guesses_by_stage(model, first, second, [(CHECKED_SIDE, TURNS, [CHECKED_SIDE], False)])
    if not guesses or len(guesses[0].support) < MANY_LINKS / 2:
        return False
    to_mirror, _ = _finish(model, first, second, guesses[0], CHECKED_SIDE)
    return misfit(mirror @ to_mirror) < to_beat


@torch.no_grad()
def align_photos(model: nn.Module, image: np.ndarray, target: np.ndarray, size: int, quick: bool) -> Alignment:
    """The answer, and whether to trust it. The identity if nothing fits."""
    device = next(model.parameters()).device
    near = Pyramid(image, device)
    far = Pyramid(target, device)
    for photo in (near, far):
        frame = photo.squeezed((size, size))
        contrast = frame - frame.mean((2, 3), keepdim=True)
        if contrast.abs().max() < 0.5 / 255:  # it shows nothing
            return Alignment(np.eye(3), 0.0, False)

    H, confidence = estimate(model, near, far, size, quick)
    H = H / H[0, 2, 2]
    if not (confidence >= HOPELESS and H.isfinite().all() and H.det() != 0):
        return Alignment(np.eye(3), min(confidence, HOPELESS) if confidence > 0 else 0.0, False)

    # A part of the overlap may agree with a wrong answer.
    if confidence >= PLAUSIBLE and (views.follows_frame(near, far, H) or is_mirrored(model, near, far, H, size)):
        confidence = unproven(confidence)
    return Alignment(H[0].cpu().numpy(), confidence, confidence >= PLAUSIBLE)
