"""Stand-ins for a picture and its mask: a survey of its colours, a shrunken copy, an invented mask."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolbox.backbones import Dino
from toolbox.images import hard_mask, resize
from toolbox.tensors import constant, full_precision, sample, to_float

# A survey is rows of 4 colours from the object in a composite, and as many from its background.
# No colour mixes the two, so recolouring a photo's survey gives the survey of the recoloured photo.
LINES = slice(0, 128)  # each row leads away from one point of the mask's edge
SPOTS = slice(128, 192)  # each row is a small patch; together they cover the region evenly
LEVELS = slice(192, 196)  # the 16 quantiles of each channel
LINE_DEPTHS = (0.0, 1.0, 2.5, 6.0)  # pixels from the edge
SPOT_SHAPE = ((0.0, 0.0), (-1.0, -0.6), (1.0, -0.6), (0.0, 1.0))  # (x, y), in 64ths of the frame
QUANTILES = (0, 0.002, 0.01, 0.03, 0.08, 0.16, 0.28, 0.42, 0.58, 0.72, 0.84, 0.92, 0.97, 0.99, 0.998, 1)
DINO_SIZE = 168  # pixels: 12 x 12 patches


@full_precision
def pick_pixels(weight: Tensor, count: int) -> Tensor:
    """`count` pixels [B, count, 1, 2], spread evenly over the mass of `weight` [B, 1, H, W]."""
    weights = weight.flatten(1).double() + 1e-9  # with no weight at all, every pixel counts alike
    mass = weights.cumsum(1)
    steps = (torch.arange(count, device=weight.device) + 0.5) / count
    index = torch.searchsorted(mass, steps * mass[:, -1:])  # [B, count]
    width = weight.shape[3]
    points = torch.stack([index % width, index // width], -1)
    return points[:, :, None].float()


def edge_lines(mask: Tensor, count: int, offsets: tuple[float, ...]) -> Tensor:
    """Points [B, count, offsets, 2] on short lines across the mask's edge. Positive offsets (pixels) lie inside."""
    padded = F.pad(mask, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., 1:-1, :]
    columns = padded[..., 1:-1]
    across = rows[..., 2:] - rows[..., :-2]
    down = columns[..., 2:, :] - columns[..., :-2, :]
    slope = torch.cat([across, down], 1)  # [B, 2, H, W]
    edge = pick_pixels(slope.square().sum(1, keepdim=True), count)  # [B, count, 1, 2]

    cross = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]  # five pixels steady the direction
    around = edge + constant(cross, edge)
    normal = F.normalize(sample(slope, around).sum(3), dim=1)  # [B, 2, count]
    normal = normal.mT[:, :, None]  # [B, count, 1, 2]
    cover = sample(mask, edge)[:, 0, :, :, None]
    edge = edge + (0.5 - cover) * normal  # onto the mask's half-way line
    return edge + constant(offsets, edge)[:, None] * normal


def split_layers(image: np.ndarray, mask: np.ndarray, size: int) -> Tensor:
    """The object and the background as RGBA [2, 4, size, size]. A soft edge blends them, so it is in neither."""
    low = int(mask.min())
    top = int(mask.max())
    margin = (top - low) / 10
    layers = []
    for region in (mask >= top - margin, mask < low + margin):  # a uniform mask leaves no background
        layer = resize(np.dstack([image, hard_mask(region)]), size, size)  # weights colours by their alpha
        layer = layer * (layer[..., 3:] > 0)  # no hidden colours
        layers.append(to_float(torch.tensor(layer)))
    return torch.stack(layers)


def layer_colours(layers: Tensor, points: Tensor, fallback: Tensor) -> Tensor:
    """The colours [2, 3, h, w] of each layer at its points [2, h, w, 2], or `fallback` where it is transparent."""
    colours, alpha = layers.split(3, 1)
    premultiplied = torch.cat([colours * alpha, alpha], 1)
    weighted, weight = sample(premultiplied, points).split(3, 1)
    return (weighted + 0.01 * fallback) / (weight + 0.01)


def ranked_grey(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Each pixel's rank in brightness (0..1) on its own side of the mask, which recolouring the object barely moves."""
    grey = resize(image, DINO_SIZE, DINO_SIZE).sum(2)
    inside = resize(mask, DINO_SIZE, DINO_SIZE) > mask.max() / 2
    ranks = np.zeros(grey.shape, np.float32)
    for region in (inside, ~inside):
        ordered = np.sort(grey[region])
        darker = np.searchsorted(ordered, grey[region], "left")
        not_brighter = np.searchsorted(ordered, grey[region], "right")
        ranks[region] = (darker + not_brighter) / (2 * max(len(ordered), 1))
    return ranks


def take_survey(
    image: np.ndarray, mask: np.ndarray, size: int, dino: Dino | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The survey of an image of any size, taken from a size x size copy. Index 0 is the object, and 1 the background.

    Returns uint8 colours [2, rows, 4, 3], the object's share of the frame, and DINOv2's features [2, spots, 384].
    """
    layers = split_layers(image, mask, size)
    rgb, alpha = layers.split(3, 1)
    top = max(int(mask.max()), 1)
    cover = torch.tensor(resize(mask, size, size))[None, None] / top

    solid = pick_pixels(alpha**4, 2048)  # faint pixels are noisy
    pixels = sample(rgb, solid).sort(2).values  # [2, 3, 2048, 1]
    ranks = [round(2047 * quantile) for quantile in QUANTILES]
    levels = pixels[:, :, ranks].view(2, 3, 4, 4)

    centres = pick_pixels(alpha, SPOTS.stop - SPOTS.start)  # [2, spots, 1, 2]
    patches = centres + torch.tensor(SPOT_SHAPE) * size / 64
    spots = layer_colours(layers, patches, sample(rgb, centres))

    # From the far end to the edge, so that a point in a soft edge takes the colour of the next one.
    offsets = (*LINE_DEPTHS, *(-depth for depth in LINE_DEPTHS))
    points = torch.cat(edge_lines(cover, LINES.stop, offsets).chunk(2, 2))  # [2, lines, depths, 2]
    columns = [pixels.mean(2, keepdim=True)]
    for column in reversed(points.split(1, 2)):
        columns.insert(0, layer_colours(layers, column, columns[0]))
    lines = torch.cat(columns[:-1], 3)

    features = None
    if dino:
        grey = torch.tensor(ranked_grey(image, mask), device=dino.cls_token.device)
        grid = dino(grey.expand(1, 3, -1, -1)).cpu()
        grid = grid.expand(2, -1, -1, -1)  # [2, 384, 12, 12]
        cells = (centres + 0.5) * grid.shape[2] / size - 0.5
        at_spots = sample(grid, cells)[..., 0].mT
        features = at_spots.half().contiguous().numpy()
    colours = torch.cat([lines, spots, levels], 2).permute(0, 2, 3, 1)
    colours = (255 * colours).round().byte().contiguous()
    return colours.numpy(), cover.mean().numpy(), features


def cut_edge(survey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Nothing continues across the edge of a real cut-out. It meets another part of the background, perhaps softly."""
    survey = survey.copy()
    if rng.random() < 0.5:
        elsewhere = survey[1, LINES]
    else:
        elsewhere = survey[1, SPOTS].repeat(2, axis=0)
    survey[1, LINES] = np.roll(elsewhere, rng.integers(20, 108), axis=0)
    feathered = rng.choice(4, p=(0.7, 0.1, 0.1, 0.1))  # this many points of a line lie in the soft edge
    survey[:, LINES, :feathered] = survey[:, LINES, feathered, None]
    return survey


def flat_backdrop(rng: np.random.Generator) -> np.ndarray:
    """One side of a survey [rows, 4, 3]: a studio's backdrop, black, white, grey or coloured, and perhaps shaded."""
    grey = rng.uniform(-0.25, 1.25)  # so that many are pure black or white
    tint = rng.choice([0, 0.03, 0.3])
    colour = grey + tint * rng.standard_normal(3)
    shade = rng.uniform(-1, 1, (LEVELS.stop, 1, 1)).repeat(4, 1)
    shade[LEVELS] = 2 * np.reshape(QUANTILES, (4, 4, 1)) - 1
    shading = rng.choice([0, 0.02, 0.1])
    shaded = colour.clip(0, 1) + shading * shade
    return (255 * shaded.clip(0, 1)).round().astype(np.uint8)


def blur_edge(survey: Tensor, amounts: Tensor) -> Tensor:
    """Mix the two sides [B, 2, 3, rows, 4] next to the edge, as resampling and JPEG do. amounts: [B, 2]."""
    of_brightness, of_colour = amounts.T[..., None, None, None, None]
    lines = survey[:, :, :, LINES]
    fading = constant([1, 0.3, 0, 0], lines)  # with depth
    other_side = (lines.flip(1) - lines) * fading
    brightness = other_side.mean(2, keepdim=True)
    lines = lines + of_brightness * brightness + of_colour * (other_side - brightness)
    rest = survey[:, :, :, LINES.stop :]
    return torch.cat([lines.clamp(0, 1), rest], 3)


def shrink_as_published(image: np.ndarray, size: int) -> np.ndarray:
    """To size x size without antialiasing, which is what the authors' weights have seen."""
    planes = torch.tensor(np.atleast_3d(image))[None].permute(0, 3, 1, 2)
    planes = F.interpolate(planes, (size, size), mode="bilinear")
    small = planes[0].permute(1, 2, 0)
    return small.numpy().reshape(size, size, *image.shape[2:])


def shrink(image: np.ndarray, size: int, as_published: bool) -> np.ndarray:
    return shrink_as_published(image, size) if as_published else resize(image, size, size)


def whole_mask(image: np.ndarray) -> np.ndarray:
    return np.full(image.shape[:2], 255, np.uint8)


def invent_mask(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A blob that tends to follow colour edges, as the outline of an object does."""
    colours = resize(image, 64, 64).astype(np.float32) / 255
    y, x = rng.integers(12, 52, 2)  # the blob grows from here
    down = np.arange(64)[:, None] - y
    across = (np.arange(64) - x) * rng.uniform(0.6, 1.6)
    distance = np.hypot(down, across) / 32
    centre = colours[y - 2 : y + 3, x - 2 : x + 3]
    own_colour = centre.mean((0, 1))
    unlike = np.linalg.norm(colours - own_colour, axis=2)

    # The blob is the cheapest share of the pixels. A coarse and noisy cost gives it a smooth, wandering outline.
    cost = (distance + rng.uniform(1, 5) * unlike).astype(np.float32)
    noise = rng.normal(0, 0.05, (24, 24))
    cost = resize(cost, 24, 24) + noise.astype(np.float32)
    cost = resize(cost, *image.shape[:2])
    share = rng.uniform(0.05, 0.4)
    threshold = np.quantile(cost[::4, ::4], share)
    return hard_mask(cost <= threshold)


def sky_mask(image: np.ndarray) -> np.ndarray:
    """All that lies above the first edge in each column: mostly a sky or a wall."""
    colours = resize(image, 128, 64).astype(np.float32)
    steps = np.abs(np.diff(colours, axis=0)).max(2)
    steps = np.pad(steps[:-1], ((2, 0), (0, 0)))  # moved down, so that the mask reaches into the edge's blur
    roughest = np.maximum.accumulate(steps, axis=0)
    return hard_mask(resize(roughest, *image.shape[:2]) < 12)  # 8-bit levels
