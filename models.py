"""The networks and their own arithmetic. An image is float RGB [B, 3, H, W] in 0..1.

Contents, each under a `# ----` banner:

    Common                   tensors, small layers, the U-Net and the Muon optimiser
    Tiles                    a network on a picture of any size
    Harmonization            the colour filters, and the networks that give their arguments
    Homography               the matcher, and the published estimators
    Interpolation            the backbones, and what meta-learning adds to them
    Panoptic segmentation    teacher, student, and the step from their maps to segments
    Shape                    curves, and the networks that regress them or vote for them
"""

import functools
import itertools
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from configurator import UserError
from toolbox.backbones import interpolators
from toolbox.backbones.pretrained import Dino, frozen_dino, load_pretrained, read_pretrained
from toolbox.backbones.spino import InstanceDecoder, SemanticDecoder, ViTAdapter
from toolbox.formats.images import hard_mask, resize
from toolbox.formats.labels import Category, Panoptic, from_maps, thing_flags
from toolbox.formats.messages import some, warn_on_rank_0, warn_once
from toolbox.synthetic.robot import CURVE_POINTS, Rig

# ---- Common

T = TypeVar("T")
AnyModule = TypeVar("AnyModule", bound=nn.Module)


def to_tensor(image: np.ndarray, device: torch.device) -> Tensor:
    """uint8 [H, W, C] to float [1, C, H, W]."""
    pixels = torch.tensor(np.ascontiguousarray(image), device=device)
    return to_float(pixels[None])


def to_float(images: Tensor) -> Tensor:
    """uint8 [..., H, W, C] to float [..., C, H, W]."""
    return images.movedim(-1, -3).contiguous().float().div_(255)


def to_image(image: Tensor) -> np.ndarray:
    """Float [1, 3 or 1, H, W] to uint8 [H, W, 3]."""
    levels = (image[0].detach().clamp(0, 1) * 255).round().byte()
    planes = levels.expand(3, -1, -1).cpu().numpy()
    return np.stack(list(planes), 2)  # plane by plane: a permuted copy is several times slower


def widen(value: object) -> object:
    """A half-precision tensor as float32. Anything else passes through."""
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value


def full_precision(function: Callable[..., T]) -> Callable[..., T]:
    """Keep geometry and colour arithmetic out of autocast: half precision costs pixels there, or gives NaN."""

    @functools.wraps(function)
    def wrapped(*args: object, **options: object) -> T:
        device = next(arg.device for arg in args if isinstance(arg, Tensor))
        widened = [widen(arg) for arg in args]
        with torch.autocast(device.type, enabled=False):
            return function(*widened, **options)

    return wrapped


def constant(values: float | Sequence | np.ndarray | Tensor, like: Tensor) -> Tensor:
    """Numbers as a tensor beside `like`, without waiting for its device."""
    return torch.as_tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """[height, width, 2]: each pixel's (x, y)."""
    xs = torch.arange(width, device=like.device, dtype=like.dtype)
    ys = torch.arange(height, device=like.device, dtype=like.dtype)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def scaled_size(size: Sequence[int], scale: float) -> list[int]:
    return [max(round(side * scale), 1) for side in size]


def resize_maps(x: Tensor, size: Sequence[int]) -> Tensor:
    """[B, C, H, W] to `size` (height, width), bilinearly and without antialiasing."""
    if x.shape[-2:] == size:
        return x
    return F.interpolate(x, size, mode="bilinear")


def halve(x: Tensor) -> Tensor:
    """The mean of each 2x2 block. An odd side is rounded up."""
    height, width = x.shape[2:]
    if height % 2 == 0 and width % 2 == 0 and not x.requires_grad:  # on a CPU, many times faster than pooling
        rows = x[..., ::2, :] + x[..., 1::2, :]
        return (rows[..., ::2] + rows[..., 1::2]) / 4
    if min(height, width) == 1:  # too thin to pool
        return resize_maps(x, [math.ceil(height / 2), math.ceil(width / 2)])
    return F.avg_pool2d(x, 2, ceil_mode=True)


def double(x: Tensor, like: Tensor) -> Tensor:
    """The way back from `halve`, to the size of `like`."""
    height, width = like.shape[2:]
    return F.interpolate(x, scale_factor=2, mode="bilinear")[..., :height, :width]


def local_maximum(maps: Tensor, reach: int) -> Tensor:
    """Within `reach` pixels of each. Two thin windows are faster than a square one."""
    side = 2 * reach + 1
    maps = F.max_pool2d(maps, (side, 1), stride=1, padding=(reach, 0))
    return F.max_pool2d(maps, (1, side), stride=1, padding=(0, reach))


@full_precision
def sample(image: Tensor, points: Tensor, padding: str = "border", mode: str = "bilinear") -> Tensor:
    """image [B, C, H, W] at points [B, h, w, 2], given as (x, y) with pixel centres on the integers."""
    height, width = image.shape[2:]
    grid = (2 * points.to(image.dtype) + 1) / constant([width, height], image) - 1  # -1..1 from edge to edge
    return F.grid_sample(image, grid.nan_to_num(), mode, padding, align_corners=False)


def jitter_colours(image: Tensor, amounts: Tensor) -> Tensor:
    """amounts [B, 4]: relative changes of brightness, contrast and saturation, and a turn of the hue."""
    brightness, contrast, saturation, hue = amounts.T[..., None, None, None]  # each [B, 1, 1, 1]
    grey = image.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)

    # The hue is a rotation of the colour about the grey axis.
    angle = 2 * math.pi * hue
    across = image.roll(1, 1) - image.roll(-1, 1)  # the cross product with (1, 1, 1)
    colour = angle.cos() * (image - grey) + angle.sin() * across / math.sqrt(3)

    deviation = grey - level + (1 + saturation) * colour
    image = level + (1 + contrast) * deviation
    return ((1 + brightness) * image).clamp(0, 1)


def imagenet_normalize(image: Tensor) -> Tensor:
    mean = constant([0.485, 0.456, 0.406], image).view(3, 1, 1)
    deviation = constant([0.229, 0.224, 0.225], image).view(3, 1, 1)
    return (image - mean) / deviation


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers through these widths, with ReLUs between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Linear(inputs, outputs))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers[:-1])


def zeroed(layer: AnyModule) -> AnyModule:
    """A last layer that starts as no correction."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Residual(nn.Sequential):
    """Its layers, added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def convolutions(*widths: int, norm: bool) -> nn.Sequential:
    """3x3 convolutions through these widths, each followed by a leaky ReLU."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1))
        if norm:
            layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.LeakyReLU(0.1, inplace=True))
    return layers


class UNet(nn.Module):
    """RRIN's U-Net: [B, inputs, H, W] to [B, outputs, H, W], for any size.

    Each of `depth` levels has half the size and twice the width of the one above. On the way back up, each joins
    its own features again.
    """

    def __init__(self, inputs: int, outputs: int, depth: int, width: int, norm: bool = False) -> None:
        super().__init__()
        widths = [min(width * 2**level, 512) for level in range(depth)]
        self.down = nn.ModuleList()
        for above, level in itertools.pairwise([inputs, *widths]):
            self.down.append(convolutions(above, level, level, norm=norm))
        self.bottom = convolutions(widths[-1], widths[-1], norm=norm)
        self.narrow = nn.ModuleList()
        for level, below in itertools.pairwise(widths):
            self.narrow.append(nn.Conv2d(below, level, 3, padding=1))
        self.up = nn.ModuleList()
        for level in widths[:-1]:
            self.up.append(convolutions(2 * level, level, level, norm=norm))
        self.last = nn.Conv2d(width, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            x = block(halve(x) if level else x)
            skips.append(x)
        x = self.bottom(x)
        for level in reversed(range(len(self.up))):
            x = self.narrow[level](double(x, skips[level]))
            x = self.up[level](torch.cat([x, skips[level]], 1))
        return self.last(x)


def newton_schulz(matrix: Tensor, rounds: int) -> Tensor:
    """A matrix with the same directions, and all its singular values near 1."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(rounds):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix  # Muon's published coefficients
    return matrix


class Muon(torch.optim.AdamW):
    """AdamW, but a group with "muon": True steps along its orthogonalised momentum (Muon, by Jordan et al., 2024).

    Faint cues are then learnt about as soon as strong ones, so a small network needs far fewer steps. Such a group may
    set "rounds" of Newton-Schulz iteration, and "like_adamw", which makes its steps as long as AdamW's at one rate.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._marked = [i for i, group in enumerate(self.param_groups) if group.get("muon")]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for i in self._marked:
            self._orthogonal_step(self.param_groups[i])
        super().step()

    def _orthogonal_step(self, group: dict) -> None:
        beta = group["betas"][0]
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))  # AdamW's loader wants a step
            state["step"] += 1
            state["momentum"].lerp_(weight.grad, 1 - beta)
            ahead = weight.grad.lerp(state["momentum"], beta).flatten(1)  # Nesterov's
            direction = newton_schulz(ahead, group.get("rounds", 5)).view_as(weight)
            scale = 0.2 * math.sqrt(max(ahead.shape)) if group.get("like_adamw") else 1
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(direction, alpha=scale * group["lr"])
            weight.grad = None  # so AdamW passes over it


def load_weights(model: nn.Module, state: dict, adopt: bool = False) -> None:
    """Fill a model from a checkpoint. With `adopt` it is another run's: what it lacks keeps its first values.

    A model with an `adopt` method then fits the weights to its own data first.
    """
    weights = state["model"]
    if adopt and hasattr(model, "adopt"):
        weights = cast(Any, model).adopt(weights, state["facts"])
    own = model.state_dict()
    misfits = [key for key in weights if key not in own or own[key].shape != weights[key].shape]
    added = [key for key in own if key not in weights]
    if misfits or (added and not adopt):
        raise UserError(f"the checkpoint does not fit the model that these settings build, at {(misfits + added)[0]}")
    model.load_state_dict(own | weights)
    if not adopt:
        for name, function in state.get("methods", {}).items():  # see migrate.py
            setattr(model, name, functools.partial(function, model))
    if added:
        warn_on_rank_0(f"{len(added)} tensors are not in the checkpoint and start fresh: {added[0]}, ...")


# ---- Tiles: a network on a picture of any size, for interpolation and segmentation


def equal_spans(length: int, count: int, overlap: int = 0) -> list[slice]:
    """`count` nearly equal parts of a length, less the empty ones. Neighbours share `overlap` pixels."""
    edges = [round(i * (length - overlap) / count) for i in range(count + 1)]
    return [slice(start, stop + overlap) for start, stop in itertools.pairwise(edges) if start < stop + overlap]


def fading_spans(length: int, largest: float, overlap: int) -> list[tuple[slice, Tensor]]:
    """The fewest parts of a length that are no longer than `largest`, each with its weights, which sum to 1."""
    count = math.ceil((length - overlap) / (largest - overlap))
    spans = equal_spans(length, max(count, 1), overlap)
    total = torch.zeros(length)
    weights = []
    for span in spans:
        steps = torch.arange(1.0, span.stop - span.start + 1)
        weights.append(torch.minimum(steps, steps.flip(0)) ** 2)  # a tile's rim is least sure
        total[span] += weights[-1]
    return [(span, weight / total[span]) for span, weight in zip(spans, weights)]


def blend_tiles(run: Callable, size: Sequence[int], largest: Sequence[float], overlap: int) -> Iterator[Tensor]:
    """Blend the maps [..., h, w] that run(rows, columns) gives for each tile. Yields finished bands, from the top."""
    height, width = size
    unfinished = None  # what this band shares with the one above
    for row, down in fading_spans(height, largest[0], overlap):
        for column, across in fading_spans(width, largest[1], overlap):
            maps = run(row, column)
            if column.start == 0:
                band = maps.new_zeros(*maps.shape[:-1], width)
            band[..., column] += maps * (down[:, None] * across).to(maps.device)
        if unfinished is not None:
            band[..., :overlap, :] += unfinished
        unfinished = band[..., -overlap:, :]
        yield band if row.stop == height else band[..., :-overlap, :]


def in_tiles(network: Callable[..., Tensor], frames: Tensor, tile: int, motion: Tensor | None = None) -> Tensor:
    """A network's answer for frames [B, N, 3, H, W] of any size. It gets its part of `motion`, if any."""

    def run(row: slice, column: slice) -> Tensor:
        part = frames[..., row, column]
        if motion is None:
            return network(part)
        height, width = (math.ceil(side / 2) for side in part.shape[3:])  # motion has half the size
        from_corner = motion[..., row.start // 2 :, column.start // 2 :]
        return network(part, motion=from_corner[..., :height, :width])

    if max(frames.shape[3:]) <= tile:
        return run(slice(0, None), slice(0, None))
    overlap = tile // 5  # a moving thing must lie in one tile in both frames
    bands = blend_tiles(run, frames.shape[3:], (tile, tile), overlap)
    return torch.cat(list(bands), 2)


# ---- Harmonization: white-box filters, and networks that read their arguments off a composite

# A filter maps colours [B, 3, H, W], each by itself. Its argument x [B, 1, 1, 1] is in -1..1, and 0 changes nothing.
# `mean` [B, 3, 1, 1] is the colour of the whole frame that it acts on. The result is clipped to 0..1.
Filters = dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]  # by name, in the order in which they act
FILTER_EPS = 1e-6


def raise_to(image: Tensor, exponent: Tensor) -> Tensor:
    return ((image + 1e-9).log() * exponent).exp()  # faster than pow


def tint_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Towards magenta (x > 0) or green. The paper has the other six filters, but not this one."""
    return image * torch.cat([x / 4, -x / 2, x / 4], 1).exp()


def temperature_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Warmer (x > 0) or cooler, by a gain for each channel."""
    cool = torch.where(x < 0, -x, 0)  # unlike abs or relu, this pair has a slope at 0
    warm = torch.where(x < 0, 0, x)
    shifted = mean + torch.cat([cool, (cool + warm) / 2, warm], 1)
    to_grey_after = shifted.mean(1, keepdim=True) / (shifted + FILTER_EPS)
    to_grey_before = mean.mean(1, keepdim=True) / (mean + FILTER_EPS)
    gain = 1 + to_grey_after - to_grey_before
    return image * gain.clamp(min=0.1)  # a strong tint would make a gain negative


def brightness_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    return image * torch.where(x < 0, 1 + x, 1 / (1 - x + FILTER_EPS))


def contrast_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    gain = torch.where(x < 0, 1 + x, 1 / (1 - x * 254 / 255))
    pivot = mean.mean(1, keepdim=True)
    return torch.addcmul((1 - gain) * pivot, image, gain)  # pivot + gain * (image - pivot)


def saturation_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """Move each pixel away from its own grey (x > 0), at most to full saturation, or towards it."""
    high = image.amax(1, keepdim=True)
    low = image.amin(1, keepdim=True)
    light = (high + low) / 2
    saturation = (high - low) / (2 * torch.minimum(light, 1 - light) + FILTER_EPS)  # as in HSL
    boost = 1 / (torch.maximum(saturation, 1 - x) + FILTER_EPS)
    gain = torch.where(x < 0, 1 + x, boost)
    return torch.lerp(light, image, gain)


def highlight_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    return 1 - raise_to(1 - image, 1 + x)


def shadow_filter(image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    return raise_to(image, 1 - x)


ALL_FILTERS: Filters = {
    "tint": tint_filter,
    "temperature": temperature_filter,
    "brightness": brightness_filter,
    "contrast": contrast_filter,
    "saturation": saturation_filter,
    "highlight": highlight_filter,
    "shadow": shadow_filter,
}


@full_precision
def filter_stages(image: Tensor, arguments: Tensor, filters: Filters, weight: Tensor | None = None) -> list[Tensor]:
    """The whole frame before the first filter and after each one. arguments: [B, filters].

    Where `image` is a sample of the frame's pixels, `weight` is the fraction of the frame that each stands for.
    """
    stages = [image]
    for function, x in zip(filters.values(), arguments.T, strict=True):
        if weight is None:
            mean = image.mean((2, 3), keepdim=True)
        else:
            mean = (image * weight).sum((2, 3), keepdim=True)
        image = function(image, x[:, None, None, None], mean).clamp(0, 1)
        stages.append(image)
    return stages


def colour_map(image: np.ndarray, arguments: Tensor, filters: Filters) -> Callable[[Tensor], Tensor]:
    """The filters as one map from colour to colour, with their statistics frozen from `image`."""
    stride = max(min(image.shape[:2]) // 256, 1)  # a thumbnail's means are within a level of the image's
    thumbnail = to_tensor(image[stride // 2 :: stride, stride // 2 :: stride], arguments.device)
    stages = filter_stages(thumbnail, arguments, filters)
    means = [stage.mean((2, 3), keepdim=True) for stage in stages]

    def apply(colours: Tensor) -> Tensor:
        for function, x, mean in zip(filters.values(), arguments[0], means):
            colours = function(colours, x.view(1, 1, 1, 1), mean).clamp(0, 1)
        return colours

    return apply


def recolour(
    image: np.ndarray, mask: np.ndarray, apply: Callable[[Tensor], Tensor], device: torch.device
) -> np.ndarray:
    """Map the colours of an RGB or RGBA image under its mask, a strip of rows at a time to stay in the cache."""
    result = image.copy()
    strip_pixels = 2**22 if device.type == "cuda" else 2**17
    rows = max(strip_pixels // image.shape[1], 1)
    for top in range(0, len(image), rows):
        columns = np.flatnonzero(mask[top : top + rows].any(0))
        if len(columns) == 0:
            continue
        strip = np.s_[top : top + rows, columns[0] : columns[-1] + 1]
        pixels = to_tensor(image[strip][..., :3], device)
        alpha = to_tensor(mask[strip][..., None], device)
        result[strip][..., :3] = to_image(torch.lerp(pixels, apply(pixels), alpha))
    return result


def harmonize(image: np.ndarray, mask: np.ndarray, arguments: Tensor, filters: Filters) -> np.ndarray:
    """Filter an image of any size under its mask."""
    return recolour(image, mask, colour_map(image, arguments, filters), arguments.device)


def preview_row(composite: np.ndarray, real: np.ndarray, mask: np.ndarray, arguments: Tensor, filters: Filters) -> dict:
    """The mask, the composite, the result of each filter, and the truth, by title."""
    side = 128  # pixels
    before = to_tensor(resize(composite, side, side), arguments.device)
    alpha = to_tensor(resize(mask, side, side)[..., None], arguments.device)
    stages = [to_image(before.lerp(stage, alpha)) for stage in filter_stages(before, arguments, filters)]
    titles = ["composite", *(f"+ {name}" for name in filters)]
    titles[-1] += " = result"
    return {"mask": to_image(alpha), **dict(zip(titles, stages)), "truth": resize(real, side, side)}


# The paper. A network has `filters`. Its `forward` gives their arguments in training, and `estimate` for one picture.

PUBLISHED_BACKBONE = "tf_efficientnet_b0"


def shrink_as_published(image: np.ndarray, size: int) -> np.ndarray:
    """To [size, size, C] without antialiasing, which is what the authors' weights have seen."""
    planes = torch.tensor(np.atleast_3d(image))[None].permute(0, 3, 1, 2)  # uint8 [1, C, H, W]
    planes = F.interpolate(planes, (size, size), mode="bilinear")
    return planes[0].permute(1, 2, 0).numpy()


def efficientnet_name(weights: str) -> str:
    """timm has two forms of EfficientNet-B0, which differ in padding and BatchNorm's epsilon. Only a name tells."""
    names = re.findall("(?:tf_)?efficientnet_b0", weights or PUBLISHED_BACKBONE)
    if not names:
        raise UserError(f"{weights}: its name must hold the timm model's, tf_efficientnet_b0 or efficientnet_b0")
    return names[-1]


def efficientnet_body(name: str, weights: str) -> nn.Module:
    """timm's EfficientNet-B0 without its stem and its classifier: [B, 32, H, W] to [B, 1280]."""
    import timm

    body = timm.create_model(name, drop_path_rate=0.2, bn_momentum=0.01)
    if weights:
        try:
            body.load_state_dict(read_pretrained(weights))
        except RuntimeError as error:
            raise UserError(f"{weights}: these weights do not fit {name}") from error
    for unused in ("conv_stem", "bn1", "classifier"):
        body.set_submodule(unused, nn.Identity())

    # timm's BatchNorm holds its activation, which the change to SyncBatchNorm on several GPUs would drop.
    for path, norm in list(body.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            body.set_submodule(path, nn.Sequential(norm, norm.get_submodule("act")))
            norm.act = nn.Identity()
    return body


class PublishedHarmonizer(nn.Module):
    """Harmonizer's own network. A composite [B, 3, H, W] and its mask to arguments [B, filters], before their clip.

    EfficientNet-B0, with one stem for the object and one for the background, feeds a cascade of linear layers.
    Their enhancer has a single stem, which sees no mask.
    """

    def __init__(self, filters: Filters, backbone: str, weights: str = "", enhancer: bool = False) -> None:
        from timm.layers import Conv2dSame

        super().__init__()
        self.filters = filters
        self.stems = nn.ModuleList()
        for inputs, outputs in [(3, 32)] if enhancer else [(4, 16), (4, 16)]:
            conv = Conv2dSame(inputs, outputs, 3, stride=2, bias=False)
            norm = nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.01)
            self.stems.append(nn.Sequential(conv, norm, nn.SiLU()))
        self.body = efficientnet_body(backbone, weights)
        # the cascade: each argument sees the state of the one before
        self.shared = nn.Linear(1280, 160)
        self.first = nn.Linear(1280, 160)
        self.links = nn.ModuleList(nn.Linear(2 * 160, 160) for _ in filters)
        self.heads = nn.ModuleList(nn.Linear(160, 1) for _ in filters)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        if len(self.stems) == 1:
            x = self.stems[0](image)
        else:
            foreground = self.stems[0](torch.cat([image, mask], 1))
            background = self.stems[1](torch.cat([image, 1 - mask], 1))
            x = torch.cat([foreground, background], 1)
        pooled = self.body(x.contiguous(memory_format=torch.channels_last))  # [B, 1280]

        shared = self.shared(pooled)
        state = self.first(pooled)
        arguments = []
        for link, head in zip(self.links, self.heads):
            state = link(torch.cat([shared, state], 1))
            arguments.append(head(state))
        return torch.cat(arguments, 1)

    def estimate(self, image: np.ndarray, mask: np.ndarray, size: int) -> Tensor:
        device = self.first.weight.device
        small_image = to_tensor(shrink_as_published(image, size), device)
        small_mask = to_tensor(shrink_as_published(mask, size), device)
        return self(small_image, small_mask).clamp(-1, 1)


# Ours. A survey stands in for a picture: 196 rows of 4 colours from the object, and as many from the background.
# No colour mixes the two, so recolouring a photo's survey gives the survey of the recoloured photo.
LINES = slice(0, 128)  # each row leads away from one point of the mask's edge
SPOTS = slice(128, 192)  # each row is a spot: 4 pixels close together. The spots cover their side evenly
LEVELS = slice(192, 196)  # the 16 quantiles of each channel
LINE_DEPTHS = (0.0, 1.0, 2.5, 6.0)  # pixels from the edge
SPOT_SHAPE = ((0.0, 0.0), (-1.0, -0.6), (1.0, -0.6), (0.0, 1.0))  # (x, y), in 64ths of the frame
QUANTILES = (0, 0.002, 0.01, 0.03, 0.08, 0.16, 0.28, 0.42, 0.58, 0.72, 0.84, 0.92, 0.97, 0.99, 0.998, 1)
DINO_SIZE = 168  # pixels: 12 x 12 patches. Finer features, or a larger DINOv2's, tell colours hardly better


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
    margin = np.ptp(mask) / 10
    layers = []
    for region in (mask >= mask.max() - margin, mask < mask.min() + margin):  # a uniform mask leaves no background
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
    grey = resize(image, DINO_SIZE, DINO_SIZE).sum(2, int)
    inside = resize(mask, DINO_SIZE, DINO_SIZE) > mask.max() / 2
    ranks = np.zeros(grey.shape, np.float32)
    for region in (inside, ~inside):
        counts = np.bincount(grey[region])
        middle_ranks = counts.cumsum() - counts / 2  # of each grey level
        ranks[region] = middle_ranks[grey[region]] / region.sum()
    return ranks


def take_survey(
    image: np.ndarray, mask: np.ndarray, size: int, dino_weights: str = "", device: torch.device | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The survey of an image of any size, taken from a size x size copy. Index 0 is the object, and 1 the background.

    Returns uint8 colours [2, rows, 4, 3], the mask's area (0..1), and DINOv2's features [2, spots, 384].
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
    spot_points = centres + torch.tensor(SPOT_SHAPE) * size / 64
    spots = layer_colours(layers, spot_points, sample(rgb, centres))

    # From the far end to the edge, so that a point in a soft edge takes the colour of the next one.
    offsets = (*LINE_DEPTHS, *(-depth for depth in LINE_DEPTHS))
    points = torch.cat(edge_lines(cover, LINES.stop, offsets).chunk(2, 2))  # [2, lines, depths, 2]
    columns = [pixels.mean(2, keepdim=True)]
    for column in reversed(points.split(1, 2)):
        columns.insert(0, layer_colours(layers, column, columns[0]))
    lines = torch.cat(columns[:-1], 3)

    features = np.zeros((2, centres.shape[1], 0), np.float16)  # without DINOv2, each spot has none
    if dino_weights:
        dino = frozen_dino(dino_weights, device or torch.device("cpu"))
        grey = torch.tensor(ranked_grey(image, mask), device=device)
        grid = dino(grey.expand(1, 3, -1, -1)).cpu()
        grid = grid.expand(2, -1, -1, -1)  # [2, 384, 12, 12]
        cells = (centres + 0.5) * grid.shape[2] / size - 0.5
        at_spots = sample(grid, cells)[..., 0].mT
        features = at_spots.half().contiguous().numpy()
    colours = torch.cat([lines, spots, levels], 2).permute(0, 2, 3, 1)
    colours = (255 * colours).round().byte().contiguous()
    return colours.numpy(), cover.mean().numpy(), features


def filter_object(colours: Tensor, area: Tensor, arguments: Tensor, filters: Filters, spots: slice) -> Tensor:
    """Of a survey's rows [B, 2, 3, rows, 4], the object's after the filters. `spots` give the frame's mean colour."""
    inside, outside = colours.unbind(1)
    frame = torch.cat([inside, outside[..., :1]], 3)  # [B, 3, rows, 4 + 1]
    area = area.view(-1, 1, 1, 1)
    weight = torch.zeros_like(frame[:, :1])
    weight[:, :, spots] = torch.cat(4 * [area / 4] + [1 - area], 3) / (SPOTS.stop - SPOTS.start)
    return filter_stages(frame, arguments, filters, weight)[-1][..., :4]


class SetPool(nn.Module):
    """Attention pooling: a set of points [B, N, inputs] to [B, width], with 4 heads."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.points = mlp(inputs, width, width, 4 + width)

    def forward(self, points: Tensor) -> Tensor:
        out = self.points(points)
        attention = out[..., :4].softmax(1)  # [B, N, heads]
        values = out[..., 4:].unflatten(2, (4, -1))  # [B, N, heads, width / heads]
        return (attention[..., None] * values).sum(1).flatten(1)


class SurveyNet(nn.Module):
    """A survey to arguments [B, filters]: colours [B, 2, 3, rows, 4], area [B], and features [B, 2, spots, 384 or 0].

    Each kind of evidence is pooled by itself: steps in colour across the edge, where a surface or a blur continues;
    the object's spots beside the background's; and the black and white points of both. With DINOv2's features it also
    knows which colour a spot ought to have, such as skin's or grass's, and which has the like of it on the other side.
    It sees no outline, no layout and no feature itself, so it has little to memorise.
    """

    AXES = ((1 / 3, 1.5, -1.2), (1 / 3, 0.0, 2.4), (1 / 3, -1.5, -1.2))  # RGB to brightness, warmth and greenness

    def __init__(self, filters: Filters, width: int, uses_dino: bool, rounds: int = 1) -> None:
        super().__init__()
        self.filters = filters
        self.rounds = rounds
        stops = 2 * len(LINE_DEPTHS)  # colours on a line, from outside to inside
        spot = 9  # its darkest, mean and brightest colour
        known = 17 * uses_dino  # see `compare_spots`
        evidence = 2 * width + 2 * (width // 2) + 4 + len(filters) * (rounds > 1)
        self.lines = SetPool(3 * stops + 3 * (stops - 1), width)
        self.inside = SetPool(3 * spot + known, width)
        self.outside = SetPool(spot + known, width // 2)
        self.levels = mlp(2 * 6 * len(QUANTILES), width, width // 2)
        self.head = mlp(evidence, 2 * width, 2 * width, len(filters))
        zeroed(self.head[-1])
        if uses_dino:
            self.expected = mlp(384, 64, 6)
            zeroed(self.expected[-1])

    @full_precision
    def opponents(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Opponent colours [..., 3] of about unit spread: of RGB, and of its logarithm, in which a gain is a shift."""
        axes = constant(self.AXES, rgb)
        logs = (rgb + 0.05).log()
        return (rgb - 0.45) @ (3.5 * axes), (logs + 0.9) @ (1.5 * axes)

    def spot_colours(self, colours: Tensor) -> Tensor:
        """[B, 2, spots, 3]: logarithmic opponent colours."""
        return self.opponents(colours[:, :, :, SPOTS].mean(4).mT)[1]

    def expect(self, features: Tensor) -> list[Tensor]:
        """The `spot_colours` that features predict, and their log precisions."""
        return list(self.expected(features.float() / 8).float().chunk(2, 3))

    def compare_spots(self, colours: Tensor, features: Tensor, expectation: list[Tensor]) -> Tensor:
        """[B, 2, spots, 17]: how each spot differs from what is expected of it, and from its like on the other side."""
        logs = self.spot_colours(colours)
        expected, log_precision = (x.detach() for x in expectation)  # or the features would name the photo
        surprise = logs - expected
        cast = (log_precision.softmax(2) * surprise).sum(2, keepdim=True)  # of each side, by its surest spots

        directions = F.normalize(features.float(), dim=3)
        likeness = directions @ directions.flip(1).mT  # [B, 2, spots, spots]
        like = (20 * likeness).softmax(3) @ logs.flip(1)
        spread = (logs - logs.mean(2, keepdim=True))[..., 1:].norm(dim=3, keepdim=True)  # 0 in a grey picture
        parts = [surprise, expected, log_precision - 1, cast.flip(1) - surprise, 2 * (logs - like)]
        return torch.cat([*parts, 4 * likeness.amax(3, keepdim=True) - 2, (spread + 0.01).log() / 2 + 1], 3)

    def evidence(self, colours: Tensor, area: Tensor, known: Tensor) -> Tensor:
        rows = colours.movedim(2, 4)  # [B, 2, rows, 4, 3]

        inner, outer = rows[:, :, LINES].unbind(1)
        plain, logs = self.opponents(torch.cat([outer.flip(2), inner], 2))  # [B, lines, stops, 3]
        steps = 4 * logs.diff(dim=2)
        steps = steps / (1 + steps.abs()).sqrt()  # the small ones tell the most
        lines = torch.cat([plain.flatten(2), steps.flatten(2)], 2)  # [B, lines, inputs]

        spots = rows[:, :, SPOTS]
        extremes_and_mean = [spots.amin(3), spots.mean(3), spots.amax(3)]
        plain, logs = self.opponents(torch.stack(extremes_and_mean, 3))
        own, around = logs.flatten(3).unbind(1)  # [B, spots, 9]: the object's, and the background's
        context = around.mean(1, keepdim=True).expand_as(own)
        inside = torch.cat([own, plain[:, 0].flatten(2), context, known[:, 0]], 2)

        levels = torch.cat(self.opponents(rows[:, :, LEVELS]), 4).flatten(1)
        own_mean, around_mean = spots.mean((2, 3)).unbind(1)  # each [B, 3]
        _, frame = self.opponents(around_mean.lerp(own_mean, area[:, None]))  # two filters depend on this colour
        extent = 3 * area[:, None].sqrt() - 1.5

        outside = torch.cat([around, known[:, 1]], 2)
        pooled = [self.lines(lines), self.inside(inside), self.outside(outside)]
        return torch.cat([*pooled, self.levels(levels), frame, extent], 1)

    def forward(self, colours: Tensor, area: Tensor, features: Tensor, expectation: list | None = None) -> Tensor:
        if features.numel():
            expectation = expectation or self.expect(features)
        logits = arguments = colours.new_zeros(len(colours), len(self.filters))
        seen = colours
        for number in range(self.rounds):
            if number:  # look again at the result: what has come to fit tells which evidence to trust
                corrected = filter_object(colours, area, arguments.detach(), self.filters, SPOTS)
                seen = torch.stack([corrected, colours[:, 1]], 1)
            known = self.compare_spots(seen, features, expectation) if expectation else features.float()  # or empty
            evidence = self.evidence(seen, area, known)
            if self.rounds > 1:
                evidence = torch.cat([evidence, 4 * arguments.detach()], 1)
            logits = logits + self.head(evidence).float() / 2
            arguments = 0.95 * logits.tanh()  # the filters' gains are unbounded at 1
        return arguments

    def estimate(self, *survey: np.ndarray) -> Tensor:
        device = next(self.parameters()).device
        colours, area, features = (torch.tensor(part, device=device)[None] for part in survey)
        return self(to_float(colours), area, features)

    def adopt(self, weights: dict[str, Tensor], facts: dict) -> dict[str, Tensor]:
        """For --init_from: what the checkpoint lacks starts at 0: later filters, rounds, or what DINOv2 tells."""
        added = len(self.filters) - len(facts["filters"])
        weights["head.4.weight"] = F.pad(weights["head.4.weight"], (0, 0, 0, added))
        weights["head.4.bias"] = F.pad(weights["head.4.bias"], (0, added))
        for key in ("inside.points.0.weight", "outside.points.0.weight", "head.0.weight"):
            inputs = self.get_parameter(key).shape[1]
            weights[key] = F.pad(weights[key], (0, max(inputs - weights[key].shape[1], 0)))
        return weights


# ---- Homography. Every estimator maps (fixed, moving) to estimates of H, such that fixed(x) = moving(H x)
# Points are (x, y) with pixel centres on the integers. Sizes are (height, width). Matrices are [B, 3, 3] float64.


class Matches(NamedTuple):
    """One round of the matcher, in the frame of the fixed image, after the moving one was warped by `start`.

    A cell is one position of a feature map. There are N of them, and each gets one match.
    """

    start: Tensor  # [B, 3, 3]
    stride: int  # pixels between cells
    cells: Tensor  # [1, N, 2] centres
    offsets: Tensor  # [B, N, 2] pixels
    log_scales: Tensor  # [B, N]: the offsets' expected error
    logits: Tensor  # [B, N, window * window]: of each shift by whole cells
    inside: Tensor  # [B, N]: does the moving image reach this cell?
    features: tuple[Tensor, Tensor]  # of the fixed and of the warped image, [B, C, rows, columns]


class Estimate(NamedTuple):
    H: Tensor  # [B, 3, 3] float64
    points: Tensor  # [B, N, 2]: where a label supervises it
    moved: Tensor  # [B, N, 2]: where it sends those points
    matches: Matches | None = None


def cell_centres(maps: Tensor, stride: int) -> Tensor:
    """[1, N, 2]: the pixel at the middle of each cell of feature maps [B, C, rows, columns]."""
    rows, columns = maps.shape[2:]
    cells = pixel_grid(rows, columns, maps).view(1, -1, 2)
    return (cells + 0.5) * stride - 0.5


def within(points: Tensor, size: Sequence[int]) -> Tensor:
    """Which points [..., 2] lie in an image of that size."""
    last_pixel = constant(size[::-1], points) - 1
    return ((points > 0) & (points < last_pixel)).all(-1)


def corners_of(image: Tensor) -> Tensor:
    """[B, 4, 2], clockwise from the top left, at the width and height themselves as the papers have them."""
    height, width = image.shape[2:]
    corners = [[0, 0], [width, 0], [width, height], [0, height]]
    like = image.new_empty(0, dtype=torch.float64)
    return constant(corners, like).expand(len(image), 4, 2)


def invert(matrices: Tensor) -> Tensor:
    """Neither waits for the device, nor raises on a singular matrix."""
    return torch.linalg.inv_ex(matrices).inverse


def project(H: Tensor, points: Tensor) -> Tensor:
    """[B, N, 2]: H applied to points [B, N, 2] or [N, 2]. In float64, which autocast and TF32 leave alone."""
    linear = H[:, :, :2].mT
    origin = H[:, None, :, 2]
    mapped = points.double() @ linear + origin  # [B, N, 3]
    depth = mapped[..., 2:]
    return mapped[..., :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)


def equations(x: Tensor, y: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """[B, 8, 2N]: each match from (x, y) to (u, v) gives two linear equations in the eight unknowns of H - I."""
    one = torch.ones_like(x)
    zero = torch.zeros_like(x)
    for_u = [x, y, one, zero, zero, zero, -u * x, -u * y]
    for_v = [zero, zero, zero, x, y, one, -v * x, -v * y]
    return torch.cat([torch.stack(for_u, 1), torch.stack(for_v, 1)], 2)


def zoom_and_shift(zoom: float, x: float, y: float) -> list[list[float]]:
    return [[zoom, 0, x], [0, zoom, y], [0, 0, 1]]


def fit_homography(
    points: Tensor, moved: Tensor, size: float, weight: Tensor | None = None, stiffness: float = 0.0
) -> Tensor:
    """Weighted least squares from points to moved, [B, N, 2] within about 0..size. Degenerate input stays finite.

    `weight` is [B, N], or [B, N, 2, 2] where a match is surer in one direction than in the other.
    `stiffness` holds the perspective back, so that a small cluster of points gives an affine map.
    """
    points, moved = torch.broadcast_tensors(points, moved)
    x, y = (2 * points.double() / size - 1).unbind(-1)  # in -1..1, where the equations are well conditioned
    u, v = (2 * moved.double() / size - 1).unbind(-1)

    rows = equations(x, y, u, v)  # [B, 8, 2N]
    if weight is None:
        weighted = rows
    elif weight.ndim == 2:
        weight = weight / (weight.mean(1, keepdim=True) + 1e-12)
        weighted = rows * weight.repeat(1, 2)[:, None]
    else:
        weight = weight / weight.mean((1, 2, 3), keepdim=True)
        by_u, by_v = weight.permute(2, 0, 3, 1).flatten(2)  # [B, 2N] each
        rows_u, rows_v = (half.repeat(1, 1, 2) for half in rows.chunk(2, 2))
        weighted = rows_u * by_u[:, None] + rows_v * by_v[:, None]
    ridge = constant([1e-9] * 6 + [1e-9 + stiffness] * 2, x).diag()  # pulls towards the identity
    normal_matrix = weighted @ rows.mT + ridge  # [B, 8, 8]
    shifts = torch.cat([u - x, v - y], 1)[..., None]  # [B, 2N, 1]
    solution, _ = torch.linalg.solve_ex(normal_matrix, weighted @ shifts)  # _ex: no wait for the device

    to_unit = constant(zoom_and_shift(2 / size, -1, -1), x)
    to_pixels = constant(zoom_and_shift(size / 2, size / 2, size / 2), x)
    change = F.pad(solution[..., 0], (0, 1)).view(-1, 3, 3)  # H - I, whose last entry is 0
    return to_pixels @ (change @ to_unit + to_unit)


def warp(image: Tensor, H: Tensor, size: Sequence[int], padding: str = "zeros") -> Tensor:
    """The image of the given size whose pixel x shows image(H x)."""
    height, width = size
    xs = torch.arange(width, device=H.device)
    ys = torch.arange(height, device=H.device)[:, None]
    per_x, per_y, origin = H[..., None, None].unbind(2)
    mapped = per_x * xs + (per_y * ys + origin)  # [B, 3, height, width]: `project`, several times faster on a grid
    depth = mapped[:, 2:]
    points = mapped[:, :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)
    images = image.expand(len(H), -1, -1, -1)
    return sample(images, points.permute(0, 2, 3, 1), padding)


def distort(image: Tensor, distortion: Tensor, clip: bool) -> Tensor:
    """Apply the numbers [B, 7] of `data.draw_distortion` to images [B, 3, H, W]."""
    brightness, contrast, saturation, hue = distortion.T[:4, :, None, None, None]
    order = distortion[:, 4:, None, None]
    image = (image + brightness) * (1 + contrast)

    # To HSV: the hue is angle / chroma, in sixths of a turn.
    high = image.amax(1, keepdim=True)
    chroma = high - image.amin(1, keepdim=True) + 1e-8
    red, green, blue = image.split(1, 1)
    angle = torch.where(green == high, blue - red + 2 * chroma, red - green + 4 * chroma)
    angle = torch.where(red == high, green - blue, angle)

    # And back to RGB, in the new channel order.
    phase = (angle / chroma + hue + 5 - 2 * order) % 6
    below_high = torch.minimum(phase, 4 - phase).clamp(0, 1)  # in units of the chroma
    image = high - (1 + saturation) * chroma * below_high
    if clip:
        image = (image.clamp(0, 1) * 255).round() / 255
    return image


# The paper's estimators


def standard_grey(image: Tensor) -> Tensor:
    """RGB [B, 3, H, W] to grey [B, 1, H, W], standardised by the mean and deviation that biHomE uses."""
    red, green, blue = image[:, :3].split(1, 1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    return (grey - 0.443) / 0.129


class ResNetStages(nn.Sequential):
    """timm's ResNet through its first `stages`, of 4. They end with 32 * 2^stages channels, at stride 2 * 2^stages."""

    def __init__(self, depth: int, inputs: int, stages: int, weights: str) -> None:
        import timm

        name = f"resnet{depth}"
        source = {"state_dict": read_pretrained(weights)} if weights else {}
        try:  # timm adapts the stem to the number of inputs
            resnet = timm.create_model(name, pretrained=bool(weights), pretrained_cfg_overlay=source, in_chans=inputs)
        except RuntimeError as error:
            raise UserError(f"{weights}: these weights do not fit {name}; see --depth") from error
        layers = list(resnet.named_children())  # the stem's four, and then the stages
        super().__init__(OrderedDict(layers[: 4 + stages]))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous(memory_format=torch.channels_last))


def content_net(widths: Sequence[int] = (1, 4, 8, 1)) -> nn.Sequential:
    """Zhang's small net, from grey [B, 1, H, W] to a feature image of that shape."""
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers


class CornerRegressor(nn.Module):
    """DeTone: two patches [B, 3, H, W] to one estimate. A ResNet reads both in grey and gives the corners' offsets.

    With a `content_net` in front it is Zhang's network.
    """

    def __init__(self, depth: int, weights: str, content: nn.Module | None = None) -> None:
        super().__init__()
        self.content = content
        self.encoder = ResNetStages(depth, inputs=2, stages=4, weights=weights)
        self.head = nn.Linear(512, 8)

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        greys = standard_grey(torch.cat([moving, fixed]))  # [2B, 1, H, W]
        if self.content is not None:
            greys = self.content(greys)
        stacked = torch.cat(greys.chunk(2), 1)  # [B, 2, H, W]
        pooled = self.encoder(stacked).mean((2, 3))  # [B, 512]
        offsets = self.head(pooled).view(-1, 4, 2)  # pixels
        corners = corners_of(fixed)
        H = fit_homography(corners, corners + offsets, fixed.shape[3])
        return [Estimate(H, corners, corners + offsets)]


class UpBlock(nn.Module):
    """A residual block from [B, width, H, W] to [B, width / 2, 2H, 2W]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(width, width, 2, stride=2),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width // 2, 1, bias=False),
            nn.BatchNorm2d(width // 2),
        )
        self.skip = nn.Sequential(
            nn.ConvTranspose2d(width, width // 2, 2, stride=2, bias=False),
            nn.BatchNorm2d(width // 2),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.skip(x))


class FieldRegressor(nn.Module):
    """Zeng: two patches [B, 3, H, W] to one estimate, fitted to the offsets that a decoder gives for every pixel."""

    def __init__(self, depth: int, weights: str) -> None:
        from timm.models.resnet import BasicBlock

        super().__init__()
        self.encoder = ResNetStages(depth, inputs=2, stages=3, weights=weights)  # 256 channels at stride 16
        self.decoder = nn.Sequential()
        for width, blocks in ((128, 3), (64, 2), (32, 1), (16, 0)):
            self.decoder.append(UpBlock(2 * width))
            for _ in range(blocks):
                self.decoder.append(BasicBlock(width, width))
        self.decoder.append(nn.Conv2d(16, 128, 1))
        self.decoder.append(nn.BatchNorm2d(128))
        self.decoder.append(nn.ReLU(inplace=True))
        self.decoder.append(nn.Conv2d(128, 2, 1))

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        height, width = fixed.shape[2:]
        stacked = torch.cat([standard_grey(moving), standard_grey(fixed)], 1)
        field = self.decoder(self.encoder(stacked))  # [B, 2, H, W] pixels
        points = pixel_grid(height, width, fixed).view(1, -1, 2)
        moved = points + field.flatten(2).mT
        H = fit_homography(points[:, ::7], moved[:, ::7], width)  # 7 shares no factor with a row, so they spread
        return [Estimate(H, points, moved)]


# Our matcher


def box_blur(images: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(images, side, stride=1, padding=side // 2, count_include_pad=False)


def local_mean(images: Tensor) -> Tensor:
    """Over about 40 pixels."""
    coarse = F.avg_pool2d(images, 8, ceil_mode=True)
    return resize_maps(box_blur(coarse, 5), images.shape[2:])


def even_contrast(images: Tensor) -> Tensor:
    """Without shading, and with faint parts strengthened: in a whole photo, one bright window would drown the rest."""
    detail = images - local_mean(images)
    contrast = local_mean(detail.abs().mean(1, keepdim=True))
    return detail / (contrast + 0.3 * contrast.mean((2, 3), keepdim=True) + 1e-3)


class TurningConv(nn.Conv2d):
    """A convolution whose outputs are four blocks of channels: the same filters, at each quarter turn.

    Turning the image then turns the maps and rolls their blocks, and changes nothing else (Cohen and Welling, 2016).
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__(inputs, outputs // 4, kernel, stride, padding=(kernel - 1) // 2, bias=False)
        self.block = 0 if inputs == 3 else inputs // 4  # colours do not turn

    def forward(self, x: Tensor) -> Tensor:
        rolled = [self.weight.roll(turn * self.block, 1) for turn in range(4)]
        turned = [filters.rot90(turn, (2, 3)) for turn, filters in enumerate(rolled)]
        weight = torch.cat(turned).contiguous(memory_format=torch.channels_last)
        if self.padding_mode == "zeros" or self.kernel_size == (1, 1):
            return F.conv2d(x, weight, None, self.stride, self.padding)
        padded = F.pad(x, (1, 1, 1, 1), "replicate")
        return F.conv2d(padded, weight, None, self.stride)


class TurningLayer(nn.Module):
    """A TurningConv, and one BatchNorm for its four blocks. The activation is left to the caller."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = TurningConv(inputs, outputs, 2 + stride, stride)
        self.norm = nn.BatchNorm2d(outputs // 4)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x).permute(0, 2, 3, 1)  # [B, H, W, C]
        blocks = x.reshape(len(x), -1, 4, self.norm.num_features)  # [B, H * W, 4, C / 4]
        blocks = self.norm(blocks.movedim(3, 1)).movedim(1, 3)
        return blocks.reshape(x.shape).permute(0, 3, 1, 2)


BLOCK = 8  # cells on a side of the blocks that `correlate` multiplies at once


def cut_blocks(maps: Tensor, side: int) -> Tensor:
    """[B, C, H, W] to [B * blocks, side * side, C]: squares of that side, one every BLOCK cells."""
    squares = maps.unfold(2, side, BLOCK).unfold(3, side, BLOCK)  # [B, C, rows, columns, side, side]
    return squares.movedim(1, -1).reshape(-1, side * side, maps.shape[1])


def square_indices(side: int, row_length: int, device: torch.device) -> Tensor:
    """[side * side]: the flat indices of the top left square of a wider array."""
    steps = torch.arange(side, device=device)
    return (steps[:, None] * row_length + steps).flatten()


@full_precision
def correlate(fixed: Tensor, moving: Tensor, radius: int) -> Tensor:
    """[B, H, W, window * window] dot products with each shift of `moving`, y outer. A matrix product per block."""
    batch, _, height, width = fixed.shape
    right = -width % BLOCK  # padding to whole blocks
    bottom = -height % BLOCK
    reach = BLOCK + 2 * radius  # side of what a block's cells can see
    around = cut_blocks(F.pad(moving, (radius, radius + right, radius, radius + bottom)), reach)
    blocks = cut_blocks(F.pad(fixed, (0, right, 0, bottom)), BLOCK)
    products = blocks @ around.mT  # [B * blocks, BLOCK * BLOCK, reach * reach]

    # Of all that its block sees, each cell keeps its own window.
    origins = square_indices(BLOCK, reach, fixed.device)
    window = square_indices(2 * radius + 1, reach, fixed.device)
    indices = (origins[:, None] + window).expand(len(products), -1, -1)
    windows = products.gather(2, indices)  # [B * blocks, BLOCK * BLOCK, window * window]
    windows = windows.view(batch, (height + bottom) // BLOCK, -1, BLOCK, BLOCK, len(window))
    windows = windows.transpose(2, 3).reshape(batch, height + bottom, width + right, -1)
    return windows[:, :height, :width]


def offset_head(radius: int, hidden: int) -> nn.Sequential:
    """Reads a cell's correlations, their expected shift and whether it is seen. Gives a correction and a log scale."""
    return nn.Sequential(
        nn.Conv2d((2 * radius + 1) ** 2 + 3, hidden, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden, hidden, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden, hidden, 3, padding=2, dilation=2),
        nn.ReLU(inplace=True),
        zeroed(nn.Conv2d(hidden, 3, 1)),
    )


def fit_matches(found: Matches, size: int) -> Tensor:
    """The H that explains a round's matches, with two Cauchy reweightings to leave the wrong ones out."""
    moved = found.cells + found.offsets
    variance = (2 * found.log_scales).exp()
    seen = found.inside + 1e-3  # never all zero
    weight = seen / variance
    for _ in range(2):
        with torch.no_grad():
            fitted = project(fit_homography(found.cells, moved, size, weight), found.cells)
            miss = (fitted - moved).square().sum(2)
        weight = seen / (variance + miss / 2)
    return fit_homography(found.cells, moved, size, weight)


class Matcher(nn.Module):
    """Two images [B, 3, H, W] to one estimate of H for each round.

    A round warps the moving image by the H so far, correlates learned features of both within a small window, and fits
    H to the matches by weighted least squares. Only the features, and the trust in each match, are learned. They come
    from a small U-Net of TurningLayers, so the search over whole photos gets three of every four turns for nothing.
    """

    RADII = {8: 5, 4: 2}  # cells searched at each stride
    SHARPNESS = 15  # turns cosine similarities into logits
    TURNS = True  # a quarter turn of the image only rolls its features by a quarter; the search relies on it if true

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        if width % 4:
            raise UserError(f"the matcher's width must be a multiple of 4, not {width}")
        self.stem = TurningLayer(3, width, stride=2)
        self.down = nn.ModuleList()  # to strides 4, 8 and 16
        widths = (width, width, 2 * width, 4 * width)
        for (inputs, outputs), depth in zip(itertools.pairwise(widths), (1, 2, 2)):
            level = nn.Sequential(TurningLayer(inputs, outputs, stride=2), nn.ReLU())
            for _ in range(depth):
                level.append(Residual(TurningLayer(outputs, outputs), nn.ReLU()))
            self.down.append(level)
        self.narrow = nn.ModuleDict()  # by stride: halves the channels of the coarser level, on the way up
        self.outputs = nn.ModuleDict()
        self.heads = nn.ModuleDict()
        for stride, channels in ((8, 2 * width), (4, width)):
            self.narrow[str(stride)] = TurningConv(2 * channels, channels)
            mix = TurningLayer(channels, channels)
            self.outputs[str(stride)] = nn.Sequential(mix, nn.ReLU(), TurningConv(channels, channels))
            self.heads[str(stride)] = offset_head(self.RADII[stride], width * (stride + 4) // 8)
        self._pad_with("replicate")

    def encode(self, image: Tensor, *strides: int) -> dict[int, Tensor]:
        """Unit-length features by stride, of images that went through `even_contrast`."""
        x = self.stem(image.contiguous(memory_format=torch.channels_last)).abs()  # an edge, whichever side is brighter
        maps = {}
        for stride, level in zip((4, 8, 16), self.down):
            x = maps[stride] = level(x)
        features = {}
        for stride in (8, 4) if 4 in strides else (8,):
            coarser = self.narrow[str(stride)](x)
            x = maps[stride] + resize_maps(coarser, maps[stride].shape[2:])
            if stride in strides:
                raw = self.outputs[str(stride)](x).float()
                is_live = raw.any(1, keepdim=True)  # the gradient of an all-zero cell would overflow float16
                features[stride] = F.normalize(raw, dim=1) * is_live
        return features

    def compare(self, fixed: Tensor, moving: Tensor, start: Tensor, limits: Sequence[int], stride: int) -> Matches:
        """Find each cell of the features `fixed` in `moving`: those of an image of size `limits`, warped by `start`."""
        radius = self.RADII[stride]
        height, width = fixed.shape[2:]
        cells = cell_centres(fixed, stride)
        inside = within(project(start, cells), limits).float()
        seen = inside.view(-1, height, width, 1)

        moving = moving * seen.permute(0, 3, 1, 2)
        similarity = correlate(fixed, moving, radius)  # [B, height, width, window * window]
        shifts = pixel_grid(2 * radius + 1, 2 * radius + 1, fixed).view(-1, 2) - radius
        chances = (self.SHARPNESS * similarity).softmax(3)
        expected = full_precision(torch.matmul)(chances, shifts)  # [B, height, width, 2], in cells

        evidence = torch.cat([similarity, expected / radius, seen], 3).permute(0, 3, 1, 2)
        out = self.heads[str(stride)](evidence).float().flatten(2).mT  # [B, N, 3]
        offsets = stride * (expected.flatten(1, 2) + out[..., :2])
        log_scales = 5 * (out[..., 2] / 2).tanh()  # within -5..5
        logits = self.SHARPNESS * similarity.flatten(1, 2)
        return Matches(start, stride, cells, offsets, log_scales, logits, inside, (fixed, moving))

    def iterate(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        """Begin with the identity, and improve it in one round for each of the strides."""
        strides = (8, 4) if self.training else (8, 8, 8, 8, 4, 4, 4, 4)
        features = self.encode(fixed, *strides)
        size = max(fixed.shape[2:])
        corners = corners_of(fixed)
        H = torch.eye(3, dtype=torch.float64, device=fixed.device).expand(len(fixed), 3, 3)
        estimates = []
        for stride in strides:
            start = H.detach()  # each round learns on its own
            warped = self.encode(warp(moving, start, fixed.shape[2:], "border"), stride)
            found = self.compare(features[stride], warped[stride], start, moving.shape[2:], stride)
            change = fit_matches(found, size)
            tame = (project(change, corners) - corners).abs().amax((1, 2)) < size  # a wild fit is worse than none
            H = torch.where(tame[:, None, None], start @ change, start)
            estimates.append(Estimate(H, corners, project(H, corners), found))
        return estimates

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        self._pad_with("zeros")
        estimates = self.iterate(even_contrast(fixed), even_contrast(moving))
        self._pad_with("replicate")
        return estimates

    def _pad_with(self, mode: Literal["zeros", "replicate"]) -> None:
        """Zeros tell a cell its place in the picture. That helps between patches, but misleads the search."""
        for layer in self.modules():
            if isinstance(layer, TurningConv):
                layer.padding_mode = mode


# ---- Interpolation
# A backbone maps frames [B, 2 or 4, 3, H, W] and a time t [B, 1, 1, 1] in 0..1 to the frame [B, 3, H, W] that lies
# between the middle two, which are called a and b. A flow is [B, 2, H, W], x first, in pixels of its own grid.


class Adaptable(nn.Module):
    """A backbone, with what adapts it to a scene: a loss, inner-loop rates, and L2F's attenuation of its weights."""

    def __init__(
        self, backbone: nn.Module, loss: Callable[..., Tensor], rates: str, steps: int, attenuate: bool
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.loss = loss  # of the backbone's output and the true frame
        tensors = list(self.adapted_parameters().values())
        self.rates = nn.ParameterList()  # one for each of those tensors, in units of inner_lr
        if rates == "meta_sgd":
            self.rates.extend(torch.ones(tensor.shape) for tensor in tensors)
        elif rates == "per_tensor":
            self.rates.extend(torch.ones(max(steps, 1)) for _ in tensors)
        if attenuate:
            self.attenuator = mlp(len(tensors), len(tensors), len(tensors))  # mean gradients to a logit for each
            self.attenuation = nn.Parameter(torch.zeros(()))

    def adapted_parameters(self) -> dict[str, Tensor]:
        """What the inner loop changes: the backbone's tensors, but those with a word of its UNADAPTED in their name."""
        words = getattr(self.backbone, "UNADAPTED", ())
        tensors = self.backbone.named_parameters()
        return {name: tensor for name, tensor in tensors if not any(word in name for word in words)}


class PublishedRRIN(nn.Module):
    """Li et al., 2020. Four U-Nets in a row: flows, their correction, masks, and a residual."""

    UNADAPTED = ("Mask.",)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.Flow_L = UNet(6, 4, depth=5, width=width)
        self.refine_flow = UNet(10, 4, depth=4, width=width)
        self.Mask = UNet(16, 2, depth=4, width=width)
        self.final = UNet(9, 3, depth=4, width=width)
        interpolators.start_xavier(self)

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        pair, crop = interpolators.pad_centred(interpolators.middle_pair(frames), 128)
        flows = interpolators.flows_to_t(interpolators.read_with(self.Flow_L, pair), t)
        flows = flows + interpolators.read_with(self.refine_flow, flows, pair)
        warped = interpolators.warp_pair(pair, flows)
        masks = interpolators.read_with(self.Mask, flows, pair, *warped).sigmoid()
        blend = interpolators.blend_visible(warped, masks[:, :1], masks[:, 1:], t)
        return (blend + interpolators.read_with(self.final, pair, blend)).clamp(0, 1)[crop]


INTERPOLATORS = {  # other people's backbones, which the paper adapts; each is built from a width
    "voxelflow": interpolators.PublishedVoxelFlow,
    "superslomo": interpolators.PublishedSuperSloMo,
    "rrin": PublishedRRIN,
    "sepconv": interpolators.PublishedSepConv,
    "cain": interpolators.PublishedCAIN,
}


@functools.cache
def frozen_vgg(weights: str, device: torch.device) -> nn.Module:
    """VGG-16 up to conv4_3, before its ReLU. No model or checkpoint holds it. Random without `weights`."""
    import timm

    with torch.random.fork_rng(devices=[]):  # building it must not change what a run draws
        vgg: Any = timm.create_model("vgg16", mlp_ratio=1 / 4096)  # its unused head would take 500 MB
    layers = vgg.features[:22]
    for pool in (layers[4], layers[9], layers[16]):
        pool.ceil_mode = True  # or the last row of an odd side would not count
    if weights:
        load_pretrained(layers, weights, lambda key: key.removeprefix("features."))
    return layers.requires_grad_(False).to(device)


@full_precision
def vgg_loss(frame: Tensor, target: Tensor, weights: str) -> Tensor:
    """The mean squared difference of VGG-16's conv4_3, on frames less Super SloMo's mean."""
    vgg = frozen_vgg(weights, frame.device)
    mean = constant(interpolators.SLOMO_MEAN, frame).view(3, 1, 1)
    return F.mse_loss(vgg(frame - mean), vgg(target - mean))


def superslomo_loss(answer: tuple | Tensor, target: Tensor, weights: str) -> Tensor:
    """Super SloMo's own loss, which also reads its flows and warps."""
    if isinstance(answer, Tensor):  # validation has the frame alone
        return F.l1_loss(answer, target)
    frame, flows, warped, misses = answer
    warping = sum(miss.abs().mean() for miss in misses)
    warping += sum(F.l1_loss(picture, target) for picture in warped)
    slopes = [flows.diff(dim=axis).abs().mean() for axis in (2, 3)]
    roughness = 2 * sum(slopes)  # summed over the two flows
    return 204 * F.l1_loss(frame, target) + 102 * warping + 0.005 * vgg_loss(frame, target, weights) + roughness


# Our optical flow, which is computed and not learned.

FLOW_RADIUS = 8  # of the full search, in pixels of a pyramid level
SEARCHED_SIDES = range(21, 81)  # the shorter sides of the levels that are searched
SPOTS_TO_PAIR = 24  # in each frame
FLOW_PIXELS = 600_000  # a larger level only inherits the flow of the one below


def stack_frames(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """N of uint8 [H, W, 3] to float [1, N, 3, H, W]."""
    return to_float(torch.tensor(np.stack(images), device=device))[None]


@full_precision
def backwarp(image: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """image(p + flow(p)) at every pixel p of the flow's grid. The image may be finer than that grid."""
    height, width = flow.shape[2:]
    columns = torch.arange(width, device=flow.device, dtype=flow.dtype)
    rows = torch.arange(height, device=flow.device, dtype=flow.dtype)
    xs = (2 * columns + 1) / width - 1  # pixel centres in -1..1
    ys = (2 * rows + 1) / height - 1
    xs = xs.add(flow[:, 0], alpha=2 / width)  # [B, H, W]
    ys = ys[:, None].add(flow[:, 1], alpha=2 / height)
    grid = torch.stack([xs, ys], 1).nan_to_num_().permute(0, 2, 3, 1)  # faster than stacking along the last axis
    return F.grid_sample(image, grid, mode, padding_mode="border", align_corners=False)


def blur(x: Tensor, passes: int = 1) -> Tensor:
    """By the kernel [1, 2, 1] / 4 along both axes."""
    for _ in range(passes):
        x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        beside = x[..., 2:] + x[..., :-2]
        x = beside.add_(x[..., 1:-1], alpha=2)
        beside = x[..., 2:, :] + x[..., :-2, :]
        x = beside.add_(x[..., 1:-1, :], alpha=2).div_(16)
    return x


def neighbours(x: Tensor, *hops: int) -> list[Tensor]:
    """x, and x as seen from each distance in `hops` to the right, left, below and above."""
    height, width = x.shape[2:]
    margin = max(hops)
    padded = F.pad(x, (margin, margin, margin, margin), mode="replicate")
    views = [x]
    for hop in hops:
        for dy, dx in ((0, hop), (0, -hop), (hop, 0), (-hop, 0)):
            top = margin + dy
            left = margin + dx
            views.append(padded[..., top : top + height, left : left + width])
    return views


def refit_flow(from_a: Tensor, from_b: Tensor, flow: Tensor, window: int, prior: float) -> Tensor:
    """Lucas-Kanade: a better flow, from two frames as `flow` aligns them. Flat regions keep their neighbours' flow.

    Every pixel is linearised about its own flow, so that noise does not build up. `window` counts passes of blur,
    and `prior` is the pull towards the smoothed flow.
    """
    _, right, left, below, above = neighbours(from_a + from_b, 1)
    dx = (right - left) / 4  # the slope of their mean
    dy = (below - above) / 4
    error = from_a - from_b
    trust = 1 / (1 + error.square().mean(1, keepdim=True) / 0.01)  # occluded pixels count for little
    error = error + dx * flow[:, :1] + dy * flow[:, 1:]  # what it would be with no flow

    # Least squares in each window: [[xx, xy], [xy, yy]] @ flow = [xe, ye].
    products = [dx * dx, dx * dy, dy * dy, dx * error, dy * error]
    means = torch.stack([product.mean(1) for product in products], 1)  # over the colours: [B, 5, H, W]
    xx, xy, yy, xe, ye = blur(means * trust, window).unbind(1)
    smooth = blur(flow, 1)
    xx = xx + prior
    yy = yy + prior
    xe = xe + prior * smooth[:, 0]
    ye = ye + prior * smooth[:, 1]
    determinant = xx * yy - xy * xy
    flow_x = yy * xe - xy * ye
    flow_y = xx * ye - xy * xe
    return torch.stack([flow_x, flow_y], 1) / determinant[:, None]


def distance(x: Tensor, y: Tensor) -> Tensor:
    """[B, 1, H, W]: the mean absolute difference over the channels."""
    return (x - y).abs_().mean(1, keepdim=True)


def search_flow(source: Tensor, target: Tensor) -> Tensor:
    """The best of all whole-pixel flows within FLOW_RADIUS. It finds what a pyramid loses: small, fast things."""
    height, width = source.shape[2:]
    side = 2 * FLOW_RADIUS + 1
    padded = F.pad(target, (FLOW_RADIUS,) * 4, mode="replicate")
    rows = []
    for dy in range(side):
        band = padded[:, :, dy : dy + height]
        shifted = band.unfold(3, width, 1).transpose(2, 3)  # [B, 3, side, H, W]
        errors = (shifted - source[:, :, None]).abs_().sum(1)
        errors.clamp_(max=0.45)  # or one edge would decide
        rows.append(halve(errors))
    costs = blur(torch.cat(rows, 1))  # [B, side * side, H / 2, W / 2]
    costs += 0.3 * costs.mean((2, 3), keepdim=True)  # a tie goes to the flow that suits the whole frame
    best = costs.min(1).indices
    flow = torch.stack([best % side, best // side], 1).to(source.dtype) - FLOW_RADIUS
    return F.interpolate(flow, scale_factor=2)[..., :height, :width]


def match_flow(source: Tensor, target: Tensor, search: bool = True, hops: tuple[int, ...] = (6, 2)) -> Tensor:
    """Where each pixel of `source` is in `target`, coarse to fine.

    On each level, a pixel takes the flow that fits best among its own, those `hops` away, none at all, and a search's.
    """
    height, width = source.shape[2:]
    flow = torch.zeros_like(source[:, :2])
    if min(height, width) > 10:
        small_source = halve(blur(source))
        small_target = halve(blur(target))
        coarse = match_flow(small_source, small_target, search, hops=(8, 3, 1))
        flow = 2 * double(coarse, source)
    if height * width > FLOW_PIXELS:
        return flow
    source = source - 0.4 * blur(source, 3)  # texture counts for more than shade, which changes with the light
    target = target - 0.4 * blur(target, 3)
    fresh = [torch.zeros_like(flow)]
    if search and min(height, width) in SEARCHED_SIDES:
        fresh.append(search_flow(source, target))
    for hop in hops:
        options = neighbours(flow, hop) + fresh
        fresh = []
        errors = [distance(source, backwarp(target, option)) for option in options]
        costs = blur(torch.cat(errors, 1), 3)
        stacked = torch.stack(options, 1)  # [B, options, 2, H, W]
        costs += 0.002 * stacked.abs().sum(2).clamp(max=1)  # what is flat stands still
        weights = (-200 * costs).softmax(1)
        flow = (stacked * weights[:, :, None]).sum(1)
        flow = refit_flow(source, backwarp(target, flow), flow, window=3, prior=5e-5)
    return flow


def _whole_shift(source: Tensor, target: Tensor) -> Tensor:
    """[B, 2, 1, 1]: by how much most of what moves in grey [B, 1, H, W] is shifted. This is phase correlation."""
    height, width = source.shape[2:]
    down = torch.hann_window(height, device=source.device)
    across = torch.hann_window(width, device=source.device)
    window = torch.outer(down, across) ** 0.25  # or the picture's edges would vote
    centred = [x - x.mean((2, 3), keepdim=True) for x in (source, target)]
    first, second = (torch.fft.rfft2(window * x) for x in centred)
    cross = second * first.conj()
    phases = cross / (cross.abs() + 1e-6)
    votes = torch.fft.irfft2(phases, (height, width)).clamp(min=0)
    votes = torch.fft.fftshift(votes, (2, 3))

    # The centroid of the highest peak.
    centre = constant([width // 2, height // 2], votes)
    shifts = (pixel_grid(height, width, votes) - centre).permute(2, 0, 1)  # [2, H, W]
    votes = votes * (shifts.abs().amax(0) > 1)  # not what stands still, such as a window's frame
    peak = blur(votes).flatten(1).argmax(1)
    best = shifts.flatten(1).T[peak]  # [B, 2]
    offsets = (shifts - best[..., None, None]).abs()
    votes = votes * (offsets.amax(1, keepdim=True) <= 1)
    total = votes.sum((2, 3), keepdim=True) + 1e-9
    return (shifts * votes).sum((2, 3), keepdim=True) / total


def _with_scroll(pair: Tensor, flow: Tensor) -> Tensor:
    """The flow, or one shift of the whole picture where that fits better over a wide area. `pair` is twice as fine.

    A pyramid takes one line of text for the next, since they differ only in their finest detail.
    """
    grey = pair.mean(1, keepdim=True)
    shift = _whole_shift(*grey.chunk(2))
    shift = torch.cat([shift, -shift])
    grey = blur(grey)
    own_flow = 2 * double(flow, grey)
    options = [own_flow, shift.expand_as(own_flow)]
    errors = [distance(grey, backwarp(swapped(grey), option)) for option in options]
    costs = halve(torch.cat(errors, 1)).clamp(max=0.1)  # capped, or one edge would decide
    wide = blur(halve(halve(costs)), 8)
    own_cost, shift_cost = resize_maps(wide, flow.shape[2:]).chunk(2, 1)
    return torch.where(shift_cost < own_cost, shift / 2, flow)


def _with_small_movers(pair: Tensor, flow: Tensor) -> Tensor:
    """The flow, mended on small, fast things such as a ball, which the pyramid's coarse levels do not show.

    Such a thing is a spot that stands out far more than its place in the other frame does. Like spots are paired.
    """
    height, width = flow.shape[2:]
    contrast = distance(pair, double(blur(halve(pair), 6), pair))
    wide_flow = double(blur(halve(flow), 6), flow)
    oddness = blur(contrast - backwarp(swapped(contrast), wide_flow), 3)
    peaks = (oddness * (oddness == local_maximum(oddness, 3))).flatten(1)
    index = peaks.topk(min(SPOTS_TO_PAIR, height * width)).indices
    spots = torch.stack([index % width, index // width], 2).to(flow.dtype)  # [2B, spots, 2]

    around = pixel_grid(5, 5, flow).view(-1, 2) - 2
    patches = sample(blur(pair), spots[:, :, None] + around).transpose(1, 2).flatten(2)  # [2B, spots, 75]
    costs = torch.cdist(patches, swapped(patches), p=1) / 75 + 0.002 * torch.cdist(spots, swapped(spots))
    partners = swapped(spots).take_along_dim(costs.argmin(2, keepdim=True), 1)

    # Each pixel tries the motion of the spot that is nearest to it.
    nearness, nearest = torch.cdist(pixel_grid(height, width, flow).view(1, -1, 2), spots).min(2, keepdim=True)
    option = (partners - spots).take_along_dim(nearest, 1).mT.reshape(flow.shape)
    option = refit_flow(pair, backwarp(swapped(pair), option), option, window=3, prior=5e-5)
    misses, new_misses = (blur(distance(pair, backwarp(swapped(pair), x)), 2) for x in (flow, option))
    is_better = (new_misses < 0.6 * misses - 0.02) & (nearness.view_as(misses) < 7)
    return torch.where(is_better, option, flow)


def dominant_flow(flow: Tensor) -> Tensor:
    """The median of a wide neighbourhood: mostly the background's motion, also behind a moving thing."""
    coarse = flow[..., ::8, ::8]
    coarse = F.pad(coarse, (4, 4, 4, 4), mode="replicate")
    windows = coarse.unfold(2, 9, 1).unfold(3, 9, 1).flatten(4)  # [B, 2, H / 8, W / 8, 81]
    return resize_maps(windows.sort(4).values[..., 40], flow.shape[2:])


def accelerations_of(own: Tensor, outer: Tensor, flow: Tensor) -> list[Tensor]:
    """By how much a steady speed misses each pixel's place in the outer frame: averaged near, and averaged widely."""
    expected = halve(backwarp(outer, -flow))
    own = halve(own)
    miss = match_flow(own, expected, search=False, hops=(3,))
    trust = 1 / (0.01 + blur(distance(own, backwarp(expected, miss)), 2))
    votes = torch.cat([2 * miss * trust, trust], 1)  # in pixels of the flow's grid
    near = blur(votes, 2)
    wide = double(blur(halve(votes), 12), votes)
    means = [sums[:, :2] / sums[:, 2:] for sums in (near, wide)]
    return [double(mean, flow) for mean in means]


def swapped(pair: Tensor) -> Tensor:
    """Both directions of a gap go through as one batch of 2B, a's first. This puts b's first."""
    return pair.roll(len(pair) // 2, 0)


@torch.no_grad()
@full_precision
def track_motion(frames: Tensor, find_scrolls: bool = False, find_small: bool = False) -> Tensor:
    """[B, 2, 4, 2, H / 2, W / 2]: all the motion of a gap, for any t. Nothing in it is learned.

    For the pixels of a, then of b: the flow to the other one, the dominant flow, and the near and wide acceleration.
    """
    count, _, height, width = frames.shape[1:]
    whole = torch.cat(interpolators.middle_pair(frames).chunk(2, 1))  # a, then b: [2B, 3, H, W]
    pair = halve(whole)
    if count == 2 and height * width <= FLOW_PIXELS:  # the time saved on outer frames buys a finer level
        flow = halve(match_flow(whole, swapped(whole))) / 2
    else:
        flow = match_flow(pair, swapped(pair))
    if find_scrolls:
        flow = _with_scroll(whole, flow)
    if find_small:
        flow = _with_small_movers(pair, flow)
    accelerations = [torch.zeros_like(flow), torch.zeros_like(flow)]
    if count == 4:
        outer = torch.cat([frames[:, 0], frames[:, 3]])
        accelerations = accelerations_of(pair, halve(outer), flow)
    fields = torch.stack([flow, dominant_flow(flow), *accelerations], 1)
    return torch.stack(fields.chunk(2), 1)


def splat(values: Tensor, flow: Tensor, priority: Tensor) -> tuple[Tensor, Tensor]:
    """Carry each pixel's values along the flow. Returns their mean by priority, and how many pixels land on each."""
    height, width = flow.shape[2:]
    flow = flow.nan_to_num().round().long()
    columns = torch.arange(width, device=flow.device)
    rows = torch.arange(height, device=flow.device)[:, None]
    x = (columns + flow[:, 0]).clamp(0, width - 1)
    y = (rows + flow[:, 1]).clamp(0, height - 1)
    votes = torch.cat([values * priority, priority, torch.ones_like(priority)], 1)
    places = (y * width + x).flatten(1)  # [B, HW]
    places = places[:, None].expand(-1, votes.shape[1], -1)
    sums = torch.zeros_like(votes).flatten(2)
    sums = sums.scatter_add_(2, places, votes.flatten(2)).view_as(votes)
    spread = blur(sums)
    sums = sums + 0.1 * spread + 1e-6 * votes  # a crack takes its neighbours' values; a hole keeps its own
    means = sums[:, :-2] / sums[:, -2:-1]
    return means, spread[:, -1:]


# Our backbone, `splat`. Its motion is computed, once a gap; what it learns is which motion to believe.


def log_scale(size: Tensor, floor: float) -> Tensor:
    """Sizes from about `floor` up, as a network's input: -1 for none, and 1 for 54 floors."""
    return (size / floor).add_(1).log_().div_(2).sub_(1)  # in place, as these maps are large


def weigh_accelerations(near: Tensor, wide: Tensor, has_outer: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a's and b's accelerations: estimates [B, 4, 2, h, w], four measures of doubt, and the steadiness."""
    near_a, near_b = near.chunk(2)
    wide_a, wide_b = wide.chunk(2)
    count = torch.add(*has_outer.chunk(2)).clamp(min=1)
    near = (near_a + near_b) / count
    wide = (wide_a + wide_b) / count
    agreement = 2 * (wide_a * wide_b).sum(1, keepdim=True)
    steady = agreement / ((wide_a**2 + wide_b**2).sum(1, keepdim=True) + 0.002)  # 1 if the two agree; -1 in a shake
    estimates = [
        wide,
        near - wide,
        steady * wide,
        (2 * t - 1) * (wide_b - wide_a),  # the nearer frame may know better
    ]
    doubts = [
        distance(near, wide),
        distance(near_a, near_b),
        distance(wide_a, wide_b),
        wide.abs().mean(1, keepdim=True),
    ]
    return torch.stack(estimates, 1), torch.cat(doubts, 1), steady


@torch.no_grad()
@full_precision
def assess_motion(frames: Tensor, t: Tensor, motion: Tensor, boldness: int) -> tuple[Tensor, ...]:
    """Bring the motion of a and of b to time t, and gather the evidence on which frame sees what. All at half size.

    Returns the network's input [B, 48, h, w]; six candidate flows from a to b through each pixel [B, 6, 2, h, w]; how
    much a and b differ along each [B, 6, h, w]; and the acceleration with three possible corrections [B, 4, 2, h, w].
    """
    first, a, b, last = (halve(frame) for frame in frames.unbind(1))
    pair = torch.cat([a, b])  # [2B, 3, h, w]
    reach = torch.cat([t, 1 - t])  # the fraction of its flow that takes a pixel to time t
    flow, dominant, near, wide = torch.cat(motion.unbind(1)).unbind(1)  # [2B, 2, h, w] each
    outer_change = distance(pair, torch.cat([first, last]))
    has_outer = (outer_change.amax((2, 3), keepdim=True) > 0).to(flow.dtype)  # at a clip's end, a frame repeats

    # Splat. Where two pixels land on one, the one in front is likely to match well, and to move against the background.
    unmatched = blur(distance(pair, backwarp(swapped(pair), flow)), 2)  # high where the other frame hides it
    matches = (-30 * unmatched.clamp(max=0.3)).exp()
    priority = matches * (1 + distance(flow, dominant)) ** boldness
    fields = torch.cat([flow, near * has_outer, wide * has_outer], 1)
    carried, landings = splat(fields, reach * flow, priority)
    splatted, near, wide = carried.split(2, 1)
    accelerations, doubts, steady = weigh_accelerations(near, wide, has_outer, t)

    # The candidates, all pointing from a to b, and how well each one fits.
    splatted_a, splatted_b = splatted.chunk(2)
    forward, backward = flow.chunk(2)
    background = torch.sub(*dominant.chunk(2)) / 2
    candidates = [splatted_a, -splatted_b, forward, -backward, background, torch.zeros_like(background)]
    errors = []  # how much a and b differ along it
    strays: list[Tensor] = []  # how far their own flows there are from it; far means another layer
    with_flow = torch.cat([pair, flow], 1)
    for candidate in candidates:
        outward = torch.cat([candidate, -candidate])
        colours, own_flow = backwarp(with_flow, -reach * outward).split(3, 1)
        errors.append(distance(*colours.chunk(2)))
        strays += distance(own_flow, outward).chunk(2)

    # The network's input, or cues: differences in colour, lengths in pixels, directions, and the rest.
    main = (splatted_a - splatted_b) / 2
    outward = torch.cat([main, -main])
    with_unmatched = torch.cat([pair, unmatched], 1)
    colours, hidden = backwarp(with_unmatched, -reach * outward).split(3, 1)
    colour = torch.add(*colours.chunk(2)) / 2
    texture = distance(colour, blur(colour))
    shades = [*errors, *hidden.chunk(2), *unmatched.chunk(2), *outer_change.chunk(2), texture]
    lengths = [*strays, *(distance(candidate, main) for candidate in candidates[2:]), doubts]
    directions = [main / 4, (main - background) / 2, splatted_a + splatted_b]
    constants = torch.cat([*has_outer.chunk(2), t], 1).expand_as(a)  # [B, 3, h, w]
    cues = [
        log_scale(torch.cat(shades, 1), 0.005),  # 13 channels
        log_scale(torch.cat(lengths, 1), 0.1),  # 20
        F.softsign(torch.cat(directions, 1)),  # 6
        torch.cat(landings.chunk(2), 1).clamp(max=3) - 1,  # 2: -1 where a frame has nothing to give
        2 * torch.cat([colour, constants], 1) - 1,  # 6
        steady,  # 1
    ]
    costs = blur(torch.cat(errors, 1), 2)
    return torch.cat(cues, 1), torch.stack(candidates, 1), costs, accelerations


@full_precision
def plan_paths(plan: Tensor, t: Tensor, candidates: Tensor, costs: Tensor, accelerations: Tensor) -> list[Tensor]:
    """From the planner's 26 channels to two paths. Each is the flows [2B, 2, h, w] from time t into a and into b."""
    logits, shifts, leads, gains = plan.contiguous().split([12, 8, 2, 4], 1)  # of the first three, half for each path
    correction = (gains[:, :, None] * accelerations).sum(1) / 2
    acceleration = 0.7 * accelerations[:, 0] + correction
    bend = t * (1 - t) / 2 * acceleration  # how far a thing that speeds up lags behind a steady one
    paths = []
    halves = [outputs.chunk(2, 1) for outputs in (logits, shifts, leads)]
    for own_logits, shift, lead in zip(*halves):
        weights = (4 * own_logits - 50 * costs).softmax(1)  # over the candidates
        flow = (weights[:, :, None] * candidates).sum(1)
        offset = bend + t * (1 - t) * lead * flow / 4  # two paths with opposite leads hedge an uncertain timing
        into_a = offset - t * flow + t * shift[:, :2]
        into_b = offset + (1 - t) * flow + (1 - t) * shift[:, 2:]
        paths.append(torch.cat([into_a, into_b]))
    return paths


@torch.no_grad()
def compare_warps(warps: list[Tensor], average: Tensor, change: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The chooser's input [B, 16, H, W], and how much a and b differ along each path.

    `warps` are a and b along the first path, then along the second. Their fourth channel is `change`, warped too.
    """
    pictures = [warp[:, :3] for warp in warps]
    errors = [distance(pictures[0], pictures[1]), distance(pictures[2], pictures[3])]
    sizes = [change]
    for error, from_a, from_b in zip(errors, warps[::2], warps[1::2]):
        sizes.append(error)
        sizes += [warp[:, 3:].abs() for warp in (from_a, from_b)]
        sizes += [distance(warp[:, :3], average) for warp in (from_a, from_b)]
    rough = (pictures[0] + pictures[3]) / 2
    detail = rough - blur(rough)
    sizes.append(distance(pictures[0], pictures[2]))
    sizes.append(detail.abs().mean(1, keepdim=True))
    differences = [pictures[0] - pictures[3], rough - average, 3 * detail]
    brightness = torch.cat([difference.sum(1, keepdim=True) for difference in differences], 1)
    log_sizes = log_scale(torch.cat(sizes, 1), 0.003)
    evidence = torch.cat([log_sizes, F.softsign(10 * brightness)], 1)
    return evidence.contiguous(memory_format=torch.channels_last), errors


@full_precision
def find_overlay(frames: Tensor, motion: Tensor, factor: int = 1) -> Tensor:
    """[B, 1, H, W] in 0..1: an overlay, such as a caption. `motion` is that of the frames shrunk by `factor`.

    It is the same in all frames, though the background moves there. Two frames cannot tell.
    """
    dominant = torch.cat(motion[:, :, 1].unbind(1))
    dominant = resize_maps(2 * factor * dominant, frames.shape[3:])  # [2B, 2, H, W]
    pair = torch.cat([frames[:, 1], frames[:, 2]])
    miss = torch.maximum(*distance(pair, backwarp(swapped(pair), dominant)).chunk(2))
    brightness = frames.mean(2)  # [B, 4, H, W]; compression smears the colour of thin lines
    change = brightness.amax(1, keepdim=True) - brightness.amin(1, keepdim=True)
    outer_change = distance(brightness[:, ::3], brightness[:, 1:3])
    has_outer = outer_change.amax((2, 3), keepdim=True) > 0
    return (10 * (miss - 4 * change - 0.15)).clamp(0, 1) * has_outer


def overlay_logits(overlay: Tensor, paths: list[Tensor]) -> Tensor:
    """[B, 6, H, W]: a rule that pins an overlay, and keeps the warps from carrying it elsewhere."""
    fringed = (4 * blur(overlay)).clamp(max=1).repeat(2, 1, 1, 1)  # letters have soft edges
    ghosts = [-ghost for path in paths for ghost in backwarp(fringed, path).chunk(2)]
    return torch.cat([*ghosts, overlay, overlay], 1).mul_(16)


class SplatNet(nn.Module):
    """Four frames, or two, and t to the frame at t. `motion` is track_motion(frames), if that is at hand.

    The flows of a and of b are splatted to time t. With the background's flow and no flow at all, they are the
    candidates. At half size, the planner mixes these into two paths through each pixel, as an edge has two layers, and
    bends the paths by the acceleration. At full size, the chooser weighs six pictures: a and b along each path, and a
    and b as they stand. So a pixel can come from the frame that sees it, and what is still need not be resampled.
    `pin` keeps captions in place by a rule. `as_recipe` gives the paths and weights, for follow_recipe, and no frame.
    """

    def __init__(self, width: int, find_scrolls: bool = False, find_small: bool = False, deep: bool = False) -> None:
        super().__init__()
        self.finds = (find_scrolls, find_small)
        self.boldness = 3 if find_small else 1  # a ball must win against the background that it lands on
        self.context = UNet(inputs=48, outputs=32, depth=3, width=width)  # the cues' surroundings, at quarter size
        for layer in self.context.modules():
            if isinstance(layer, nn.Conv2d):
                zeroed(layer)  # for its bias
                nn.init.kaiming_normal_(layer.weight, 0.1)  # so that the signal survives the depth
        self.local = nn.Conv2d(48, 32, 1)  # the cues themselves, at half size
        self.planner = zeroed(nn.Conv2d(32, 26, 1))
        self.notes = nn.Conv2d(32, 16, 1)  # what the planner tells the chooser
        self.deeper = Residual(*convolutions(32, 32, 32, norm=False)[:-1]) if deep else nn.Identity()
        self.review = convolutions(32 + 16, 32, 32, norm=False) if deep else None  # of how the plan turned out
        self.reader = nn.Conv2d(16, 16, 3, padding=1)  # the chooser's first layer
        self.chooser = nn.Sequential(
            nn.LeakyReLU(0.1, inplace=True),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.LeakyReLU(0.1, inplace=True),
            zeroed(nn.Conv2d(16, 6 + 2, 1)),  # a logit for each picture, and two amounts of blur
        )
        nn.init.normal_(self.context.last.weight, std=0.02)
        with torch.no_grad():  # the paths must start apart: the first leans to a's flow, the second to b's
            self.planner.get_parameter("bias")[[0, 6 + 1]] = 0.5

    def forward(
        self, frames: Tensor, t: Tensor, motion: Tensor | None = None, pin: bool = False, as_recipe: bool = False
    ) -> Tensor:
        if motion is None:
            motion = track_motion(frames, *self.finds)
        if frames.shape[1] == 2:
            frames = frames.repeat_interleave(2, 1)
        a = frames[:, 1]
        b = frames[:, 2]

        # Plan, at half size.
        cues, candidates, costs, accelerations = assess_motion(frames, t, motion, self.boldness)
        cues = cues.contiguous(memory_format=torch.channels_last)
        context = double(self.context(halve(cues)), cues)
        features = self.deeper(F.leaky_relu_(self.local(cues).add_(context), 0.1))  # [B, 32, H / 2, W / 2]
        paths = plan_paths(self.planner(features), t, candidates, costs, accelerations)
        paths = [double(2 * path, a) for path in paths]  # at full size
        del cues, candidates, costs, accelerations, context  # 130 MB at 720p, which the next steps can then reuse

        # Warp. Each pixel takes along how much it changes where it stands, since an overlay must not travel.
        change = distance(a, b)
        pair = torch.cat([torch.cat([frame, change], 1) for frame in (a, b)])  # [2B, 4, H, W]
        is_hurried = as_recipe and self.review  # a recipe's warps are only evidence, and the review needs their time
        warps: list[Tensor] = []
        for path in paths:
            warps += backwarp(pair, path, "bilinear" if is_hurried else "bicubic").chunk(2)  # bilinear blurs

        # Choose, at full size. Untrained, the weights favour the nearer frame, and a path along which a and b agree.
        evidence, (first_error, second_error) = compare_warps(warps, a.lerp(b, t), change)
        if self.review:
            features = features + self.review(torch.cat([features, halve(evidence)], 1))
        choice = self.chooser(self.reader(evidence).add_(double(self.notes(features), a)))
        logits, amounts = choice.to(a.dtype).contiguous().split([6, 2], 1)
        still_error = 2 * change + 0.05
        errors = torch.cat([first_error, first_error, second_error, second_error, still_error, still_error], 1)
        nearness = torch.cat([1 - t, t] * 3, 1).clamp(min=1e-6).log()
        logits = 4 * logits + nearness - 20 * errors
        if pin:  # thin text over a pan is too rare in training to be learned
            logits = logits + overlay_logits(find_overlay(frames, motion), paths)
        weights = logits.softmax(1)  # [B, 6, H, W]
        *moving, still_a, still_b = weights.split(1, 1)
        frame = a * still_a + b * still_b
        for warped, weight in zip(warps, moving):
            frame = torch.addcmul(frame, warped[:, :3], weight)

        # Blur what is in doubt, or with a negative amount sharpen it. What stands still is left alone.
        fine_amount, coarse_amount = (amounts * (1 - still_a - still_b)).chunk(2, 1)
        soft = blur(frame.detach())
        coarse_change = coarse_amount * (blur(soft, 4) - soft)
        if not as_recipe:
            return frame + fine_amount * (soft - frame.detach()) + coarse_change
        doubt = fine_amount.clamp(0, 1)  # larger frames need no sharpening
        flows = [flow for path in paths for flow in path.chunk(2)]
        return torch.cat([*flows, weights * (1 - doubt), doubt * soft + coarse_change], 1)


# Large frames: SplatNet decides on shrunk ones, and only the warps and their mix are made at full size.


def shrink_frames(frames: Tensor, pixels: int) -> tuple[Tensor, int]:
    """[B, N, 3, H, W] by the least whole factor that leaves about so many pixels, and that factor. 0: no limit."""
    height, width = frames.shape[3:]
    factor = min(math.ceil(math.sqrt(height * width / pixels)), height, width) if pixels else 1
    if factor == 1:
        return frames, 1
    planes = frames.flatten(1, 2)
    small = halve(planes) if factor == 2 else F.avg_pool2d(planes, factor, ceil_mode=True)
    return small.unflatten(1, (-1, 3)), factor


def embolden_overlay(small: Tensor, frames: Tensor, motion: Tensor, factor: int) -> Tensor:
    """The shrunk frames with a thin overlay made bold. Averaged with what moves behind it, it would be lost."""
    overlay = find_overlay(frames.mean(2, keepdim=True), motion, factor)  # in grey, which takes a third of the memory
    coverage = F.avg_pool2d(overlay, factor, ceil_mode=True)  # of each small pixel
    colour = F.avg_pool2d(overlay * frames[:, 1], factor, ceil_mode=True) / (coverage + 1e-6)
    opacity = (factor * coverage).clamp(max=1)  # a line one pixel wide fills it
    return small.lerp(colour[:, None], opacity[:, None])


def follow_recipe(recipe: Tensor, frames: Tensor, factor: int) -> Tensor:
    """The frame at full size, from what SplatNet decided on the four frames shrunk by `factor`.

    The recipe [B, 17, h, w] is four flows, the weights of the six pictures, and what blur adds to their mix.
    """
    height, width = frames.shape[3:]
    pair = frames[:, 1:3].transpose(0, 1).flatten(0, 1)  # a and b as one batch, which a warp spreads over threads

    def enlarged(maps: Tensor) -> Tensor:
        return F.interpolate(maps, scale_factor=factor, mode="bilinear")[..., :height, :width]

    flows, weights, blurred = recipe.split([4 * 2, 6, 3], 1)
    frame = enlarged(blurred)
    for path, both_weights in itertools.zip_longest(flows.split(4, 1), weights.split(2, 1)):
        pictures = pair  # the last two have no path
        if path is not None:
            pictures = backwarp(pair, enlarged(factor * torch.cat(path.chunk(2, 1))), "bicubic")
        for picture, weight in zip(pictures.chunk(2), both_weights.chunk(2, 1)):
            frame.addcmul_(picture, enlarged(weight))
    return frame


# ---- Panoptic segmentation
#
# image -> maps (`image_maps`) -> segments (`to_segments`). The network sees an image, or each of its tiles, at the size
# of a `view`, and answers at the `size` of the maps, which may be finer. `cfg` is train_panoptic.py's Config.
# A blob is a connected region of one thing class. It holds one or more instances, each grown from a core inside it.


def sample_places(maps: Tensor, places: Tensor) -> Tensor:
    """maps [B, C, H, W] at places [B, N, 2], given as (x, y) in 0..1. Returns [B, N, C]."""
    height, width = maps.shape[2:]
    points = places[:, :, None] * constant([width, height], places) - 0.5  # [B, N, 1, 2], in pixels
    return sample(maps, points)[..., 0].mT


@full_precision
def local_contrast(image: Tensor, window: int) -> Tensor:
    """[B, 6, H, W]: each pixel's height above the darkest level nearby, over the range there and as a logarithm.

    Dim and bright objects then look alike, and a pixel's input does not depend on what else is in its tile.
    """
    height, width = image.shape[2:]
    cell = 4  # pixels: these levels are smooth, so they are taken on a coarse grid, which also averages noise away
    coarse = F.adaptive_avg_pool2d(image, (math.ceil(height / cell), math.ceil(width / cell)))
    reach = window // (2 * cell)
    darkest = -local_maximum(-coarse, reach)
    span = local_maximum(coarse - darkest, reach).amax(1, keepdim=True)  # one for all channels, so colours survive
    levels = F.pad(torch.cat([darkest, span], 1), [2] * 4, "replicate")
    levels = F.avg_pool2d(levels, 5, stride=1)  # no steps
    darkest, span = resize_maps(levels, (height, width)).split(3, 1)
    above = (image - darkest).clamp(min=0)
    relative = above / (span + 0.05)  # an empty region is not amplified without bound
    return torch.cat([4 * relative - 1, (above + 0.02).log() + 3], 1)  # both about -1 on the background


def dinov2(size: str, weights: str, pretrained: bool) -> Dino:
    usual = "" if size == "tiny" else f"facebook/dinov2-{size}"  # tiny is random
    return Dino(size, (weights or usual) if pretrained else "")


class TimmBackbone(nn.Module):
    """A convolutional network of timm, through its last stage but one, whose stride is usually 16."""

    def __init__(self, name: str, weights: str, pretrained: bool) -> None:
        import timm

        super().__init__()
        if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
            raise UserError(f"--backbone={name}: neither a size of DINOv2 (small, base, tiny) nor a model of timm")
        options: dict = {"features_only": True, "out_indices": [-2]}
        if pretrained and weights:  # with features_only, timm itself would pass over every tensor that is missing
            whole = timm.create_model(name, num_classes=0)
            load_pretrained(whole, weights)
            options["pretrained_cfg_overlay"] = {"state_dict": whole.state_dict()}
        net: Any = timm.create_model(name, pretrained, **options)
        if net.pretrained_cfg.get("fixed_input_size"):
            raise UserError(f"--backbone={name} takes images of only one size; choose a convolutional model")
        (self.width,) = net.feature_info.channels()
        self.net = net

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image)[0]


class Segmenter(nn.Module):
    """What teacher and student share. `facts` is what they know of their training data: see data.measure_shots."""

    class_layer: str  # the name of the layer that has one output for each class
    tile_side = 0  # pixels; 0: a tile has the size of a training view, as DINOv2 needs
    resolution = 1.0  # the finest detail that it can give at scale 1, in cells along a pixel of the view

    def __init__(self, facts: dict) -> None:
        super().__init__()
        self.facts = facts
        self.categories = [Category(*category) for category in facts["categories"]]
        self.is_thing = thing_flags(self.categories)

    def adopt(self, weights: dict[str, Tensor], old_facts: dict) -> dict[str, Tensor]:
        """Another run's weights, for our classes: those of the same name keep theirs, and the others start fresh."""
        old_names = [name for _, name, _ in old_facts["categories"]]
        adopted = dict(weights)
        for key in (f"{self.class_layer}.weight", f"{self.class_layer}.bias"):
            rows = self.state_dict()[key].clone()
            if key in weights and weights[key].shape[1:] == rows.shape[1:]:  # else the misfit is reported later
                for row, category in enumerate(self.categories):
                    if category.name in old_names:
                        rows[row] = weights[key][old_names.index(category.name)]
                adopted[key] = rows
        if new_names := [category.name for category in self.categories if category.name not in old_names]:
            warn_on_rank_0(f"new classes, whose outputs start fresh: {some(new_names)}")
        return adopted

    def thresholds(self, cfg: Any) -> dict[str, float]:
        """Those that are given, else those that training set, else ones that remove nothing."""
        neutral = {"interior": 0.5, "min_confidence": 0.0, "min_area": 0.0}
        given = {name: getattr(cfg, name) for name in neutral if getattr(cfg, name) is not None}
        return neutral | self.facts["thresholds"] | given

    def prepare(self, image: np.ndarray, cfg: Any) -> tuple[np.ndarray, float]:
        """An image as it is to be segmented, and its `tile_scale`."""
        if self.facts["grey"] and not is_colourless(image):
            warn_once("the model knows only grey pictures, so the brightest channel is read; --channel picks one")
            image = image.max(2, keepdims=True).repeat(3, 2)
        return image, self.tile_scale(cfg)

    def tile_scale(self, cfg: Any) -> float:
        """The view's pixels for each of the image's, if it predicts in tiles; else 0."""
        return cfg.pixel_scale or (self.facts["pixel_scale"] if self.facts["tiled"] and cfg.object_size else 0)

    def fineness(self, cfg: Any) -> float:
        """The maps' pixels for each pixel of the view. Those of tiles are never finer than the image."""
        finest = self.resolution * (max(cfg.scales + cfg.boundary_scales) if cfg.stage == 1 else 1)
        return min(2 * finest, 1 / self.tile_scale(cfg)) if self.tile_scale(cfg) else finest

    def unit_area(self, cfg: Any, pixels: int) -> float:
        """The area of which min_area is a fraction, in maps of this many pixels: one view if in tiles, else all."""
        return math.prod(cfg.view) * self.fineness(cfg) ** 2 if self.tile_scale(cfg) else pixels

    def input_of(self, image: np.ndarray, size: Sequence[int], box: tuple | None = None) -> Tensor:
        device = next(self.parameters()).device
        return to_tensor(resize(image, size[0], size[1], box), device)


# Stage 1


class PointHead(nn.Module):
    """An MLP on upsampled features, evaluated at chosen points only.

    The first layer is linear, so it commutes with the upsampling and runs once a patch: the caller applies `first`.
    In: its result [B, hidden, h, w], places [B, N, 2], and optional details [B, N, D]. Out: logits [B, N, outputs].
    """

    def __init__(self, features: int, details: int, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(features, widths[0], 1)
        self.rest = mlp(*widths, outputs)
        self.from_details = nn.Linear(details, widths[0], bias=False) if details else None

    def forward(self, first: Tensor, places: Tensor, details: Tensor | None) -> Tensor:
        hidden = sample_places(first, places).contiguous()  # [B, N, hidden]
        if self.from_details is not None:
            hidden = hidden + self.from_details(details)
        return self.rest(F.relu(hidden))


class Teacher(Segmenter):
    """A semantic and a boundary head on frozen DINOv2. Ours adds `detail`: a small U-Net on the pixels.

    In: the backbone's features of a view [B, D, h, w], pixels of some part of that view [B, 3, H, W], and N points,
    as (x, y) in 0..1 both of the view (`places`) and of that part (`pixel_places`).
    Out: logits [B, N, classes + 1]. The last says how far inside an instance a point is: see cfg.boundary_loss.
    """

    POINTS_AT_ONCE = 8192  # keeps the heads' activations in the processor's cache
    DETAIL_GAIN = 8  # a fresh U-Net's output is faint beside DINOv2's features

    def __init__(self, facts: dict, backbone: Any, widths: list, detail: int, window: int, normed: bool) -> None:
        """`widths` holds those of the semantic head's layers, and those of the boundary head's."""
        super().__init__(facts)
        self.backbone = backbone.requires_grad_(False).eval()
        self.normed = normed
        self.contrast_window = window
        self.resolution = 1.0 if detail else 0.5  # patches hold no finer detail
        self.detail = UNet(6 if window else 3, 2 * detail, depth=3, width=detail) if detail else None
        self.semantic = PointHead(backbone.width, 2 * detail, widths[0], len(self.categories))
        self.boundary = PointHead(backbone.width, 2 * detail, widths[1], 1)
        self.class_layer = f"semantic.rest.{len(self.semantic.rest) - 1}"

    def train(self, mode: bool = True) -> "Teacher":
        super().train(mode)
        self.backbone.eval()  # its features are cached, so it may have no dropout and no changing statistics
        return self

    def encode(self, image: Tensor) -> Tensor:
        """The backbone's features. Any module with a `width` will do; all but DINOv2 get a normalised image."""
        if isinstance(self.backbone, Dino):
            return self.backbone(image, self.normed)
        return self.backbone(imagenet_normalize(image))

    def standardize(self, pixels: Tensor) -> Tensor:
        if self.contrast_window:
            return local_contrast(pixels, self.contrast_window)
        as_one_channel = pixels.flatten(1)[:, None]  # one mean and deviation for an image, so colours survive
        return F.instance_norm(as_one_channel, eps=1e-3).view_as(pixels)

    def forward(self, features: Tensor, pixels: Tensor, places: Tensor, pixel_places: Tensor) -> Tensor:
        for_semantic = self.semantic.first(features).contiguous()  # [B, hidden, h, w]
        for_boundary = self.boundary.first(features).contiguous()
        detail_maps = None
        if self.detail:
            detail_maps = self.DETAIL_GAIN * self.detail(self.standardize(pixels))  # [B, 2 * detail, H, W]

        chunks = []
        for start in range(0, places.shape[1], self.POINTS_AT_ONCE):
            chunk = slice(start, start + self.POINTS_AT_ONCE)
            details = None if detail_maps is None else sample_places(detail_maps, pixel_places[:, chunk])
            semantic = self.semantic(for_semantic, places[:, chunk], details)
            interior = self.boundary(for_boundary, places[:, chunk], details)
            chunks.append(torch.cat([semantic, interior], 2))
        return torch.cat(chunks, 1)

    def dense(self, image: Tensor, height: int, width: int) -> Tensor:
        """Probabilities [classes + 1, height, width] of class and of interior, on a grid over image [1, 3, H, W]."""
        centres = pixel_grid(height, width, image).view(1, -1, 2) + 0.5
        places = centres / constant([width, height], centres)
        logits = self(self.encode(image), image, places, places)[0]  # [height * width, classes + 1]
        classes = logits[:, :-1].softmax(1)
        interior = logits[:, -1:].sigmoid()
        return torch.cat([classes, interior], 1).T.unflatten(1, (height, width))

    def probabilities(self, image: np.ndarray, view: list[int], size: list[int], scales: Sequence[int]) -> Tensor:
        """[classes + 1, *size], the mean over scales. At scale n, each of n x n parts is enlarged to the view."""
        height, width = size
        image_height, image_width = image.shape[:2]
        total = self.semantic.first.weight.new_zeros(len(self.categories) + 1, height, width)
        for n in scales:
            for row, column in itertools.product(equal_spans(height, n), equal_spans(width, n)):
                left, right = (x * image_width / width for x in (column.start, column.stop))
                top, bottom = (y * image_height / height for y in (row.start, row.stop))
                pixels = self.input_of(image, view, (left, top, right, bottom))
                part = total[:, row, column]
                part += self.dense(pixels, *part.shape[1:]) / len(scales)
        return total

    def maps(self, image: np.ndarray, view: list[int], size: list[int], cfg: Any) -> Tensor:
        """[classes + 1, *size]: the probabilities of each class, and then the boundary head's answer."""
        maps = self.probabilities(image, view, size, cfg.scales)
        if cfg.boundary_scales:
            maps[-1] = self.probabilities(image, view, size, cfg.boundary_scales)[-1]
        return maps

    def instances(self, classes: np.ndarray, extra: Tensor, min_core: float, cfg: Any) -> np.ndarray:
        """Each pixel's instance, from its likeliest class and the maps that follow the classes'."""
        from skimage.measure import label

        blobs = label(self.is_thing[classes] * (classes + 1), connectivity=1)  # 0 on stuff
        level = self.thresholds(cfg)["interior"]
        if cfg.boundary_loss == "plain":
            return fuse_cores(blobs, extra[0].numpy() > level, min_core)
        return flood_cores(classes, blobs, extra[0].numpy(), level, min_core)


# Stage 2


class Student(Segmenter):
    """What the students share, after Panoptic-DeepLab.

    In: images [B, 3, H, W]. Out: class logits [B, classes, H, W], a heat map of the instances' centres [B, 1, H, W],
    and each pixel's offset to its centre [B, 2, H, W], as (dy, dx) in units of the heat map's sigma.
    """

    MIN_PEAK = 0.1  # of the heat map, for a centre
    PEAK_WINDOW = 7  # pixels of the view: a centre is the highest point of a square with this side
    max_instances: int  # in one scene; tiles have no limit

    def maps(self, image: np.ndarray, view: list[int], size: list[int], cfg: Any) -> Tensor:
        """[classes + 3, *size]: the probabilities of each class, and then the centres and offsets."""
        logits, centre, offset, *_ = self(self.input_of(image, view))
        maps = torch.cat([logits.softmax(1), centre, offset], 1)
        return resize_maps(maps, tuple(size))[0]

    def instances(self, classes: np.ndarray, extra: Tensor, min_core: float, cfg: Any) -> np.ndarray:
        """Each thing pixel joins the centre nearest to where it points. `classes` gets each instance's majority."""
        from skimage.measure import label

        fineness = self.fineness(cfg)
        centre = extra[:1]
        reach = round(self.PEAK_WINDOW * fineness) // 2
        is_peak = (centre > self.MIN_PEAK) & (centre == local_maximum(centre, reach))
        order = centre[is_peak].argsort(descending=True, stable=True)
        peaks = is_peak[0].nonzero()[order].numpy()  # [M, 2]: (y, x), the highest first
        on_thing = self.is_thing[classes]
        if self.tile_scale(cfg):
            blobs = label(on_thing, connectivity=1)  # among many small objects, a pixel stays in its own blob
        else:
            blobs = np.zeros(classes.shape, np.uint8)  # a pixel may join any peak, and is void if there is none
            peaks = peaks[: self.max_instances]

        pixels = np.argwhere(on_thing)  # [N, 2]
        offsets = extra[1:].numpy()[:, on_thing].T * (cfg.sigma * fineness)  # in pixels of the maps
        owners = nearest_owners(blobs, pixels, pixels + offsets, peaks, np.arange(1, len(peaks) + 1))
        votes = np.zeros((owners.max(initial=0) + 1, len(self.categories)), int)
        np.add.at(votes, (owners, classes[on_thing]), 1)
        classes[on_thing] = votes.argmax(1)[owners]
        instances = np.zeros(classes.shape, np.int32)
        instances[on_thing] = owners
        return instances


class PublishedStudent(Student):
    """Two decoders on frozen DINOv2, with or without the ViT-Adapter."""

    class_layer = "semantic_head.semconv_guda"
    max_instances = 200

    def __init__(self, facts: dict, backbone: nn.Module, adapter: bool, width: int, sigma: int) -> None:
        if not isinstance(backbone, Dino):
            raise UserError("SPINO's students need a DINOv2 backbone: small, base or tiny")
        super().__init__(facts)
        self.backbone = backbone
        self.sigma = sigma
        self.adapter = ViTAdapter(backbone.width) if adapter else None
        self.semantic_head = SemanticDecoder(backbone.width, len(self.categories), width, skips=adapter)
        self.instance_head = InstanceDecoder(backbone.width, width, skips=adapter)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.adapter(self.backbone, imagenet_normalize(image)) if self.adapter else [self.backbone(image)]
        centre, offset = self.instance_head(maps)
        outputs = [self.semantic_head(maps), centre, offset.float() / self.sigma]
        return [resize_maps(output.float(), image.shape[2:]) for output in outputs]


class UNetStudent(Student):
    """Ours: a U-Net on the pixels, with no backbone."""

    class_layer = "semantic"
    max_instances = 2000
    tile_side = 512

    def __init__(self, facts: dict, width: int, contrast_window: int, depth: int = 4) -> None:
        super().__init__(facts)
        self.contrast_window = contrast_window
        self.unet = UNet(6 if contrast_window else 3, 2 * width, depth, width, norm=True)
        self.semantic = nn.Conv2d(2 * width, len(self.categories), 1)
        self.centre = zeroed(nn.Conv2d(2 * width, 1, 1))  # nearly all of a heat map is 0
        self.offset = nn.Conv2d(2 * width, 2, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        pixels = local_contrast(image, self.contrast_window) if self.contrast_window else imagenet_normalize(image)
        hidden = F.relu(self.unet(pixels))  # [B, 2 * width, H, W]
        return [head(hidden).float() for head in (self.semantic, self.centre, self.offset)]


class AnyScaleStudent(UNetStudent):
    """Ours, as shipped: it also reads dark objects on a light ground, and finds each image's scale by itself.

    A fourth output [B, 3, H, W] holds, on objects, by how many octaves they are larger than cfg.object_size, and the
    log precision of that; and everywhere the logit that the picture is an everyday photo and no micrograph.
    """

    PYRAMID = (2, 4, 8, 16)  # an image is looked at so many times smaller: a third of its pixels in all
    PHOTO_LOGIT = -1.0  # a mean above this makes a photo. It is below 0, as photos are few in training

    def __init__(self, facts: dict, width: int, contrast_window: int) -> None:
        super().__init__(facts, width, contrast_window)
        self.unet = UNet(12, 2 * width, 4, width, norm=True)
        self.scale = nn.Conv2d(2 * width, 3, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        contrasts = [local_contrast(pixels, self.contrast_window) for pixels in (image, 1 - image)]
        hidden = F.relu(self.unet(torch.cat(contrasts, 1)))
        return [head(hidden).float() for head in (self.semantic, self.centre, self.offset, self.scale)]

    def ballots(self, image: np.ndarray) -> Iterator[Tensor]:
        """For each tile of each level, [3, cells]: a vote for the octave, its weight, and the logit of a photo."""
        for shrink in self.PYRAMID:
            height, width = scaled_size(image.shape[:2], 1 / shrink)
            if min(height, width) < 48 and shrink > self.PYRAMID[0]:
                break
            small = resize(image, height, width)
            spans = [equal_spans(side, math.ceil(side / self.tile_side)) for side in (height, width)]
            for tile in itertools.product(*spans):
                logits, _, _, scale = self(self.input_of(small[tile], small[tile].shape))
                on_thing = logits[0].softmax(0)[self.is_thing].sum(0)
                octaves, log_precision, is_photo = scale[0]
                weight = shrink**2 * (on_thing > 0.5) * (2 * log_precision).exp()  # by area, and by inverse variance
                yield torch.stack([octaves + math.log2(shrink), weight, is_photo])[:, ::2, ::2].flatten(1).cpu()

    def prepare(self, image: np.ndarray, cfg: Any) -> tuple[np.ndarray, float]:
        """The scale is the votes' weighted median, in half octaves. A photo is shown as an empty field."""
        if cfg.pixel_scale:
            return image, cfg.pixel_scale
        octaves, weights, is_photo = torch.cat(list(self.ballots(image)), 1).nan_to_num()
        if is_photo.mean() > self.PHOTO_LOGIT:
            warn_once("nothing is counted in pictures that look like everyday photos, unless --pixel_scale is given")
            return np.zeros_like(image), 1 / self.PYRAMID[-1]
        if not weights.any():
            return image, 1.0
        octaves, order = octaves.sort()
        below = weights[order].double().cumsum(0)
        median = octaves[torch.searchsorted(below, below[-1] / 2)]
        return image, 2 ** (-round(2 * median.clamp(-1, 5).item()) / 2)


# Grouping pixels into instances


def find_cores(blobs: np.ndarray, interior: np.ndarray, min_core: float) -> np.ndarray:
    """Number the connected parts of each blob's interior that have `min_core` pixels. 0 elsewhere."""
    from skimage.measure import label

    parts = label(blobs * interior, connectivity=1)
    is_large = np.bincount(parts.ravel()) >= min_core
    return parts * is_large[parts]


def nearest_owners(
    blobs: np.ndarray, pixels: np.ndarray, aims: np.ndarray, sites: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """An instance for each of pixels [N, 2]: the owner of the site, in its own blob, that is nearest to its aim."""
    from scipy.spatial import KDTree

    apart = 1e6  # on a third axis, each blob lies this far from the next
    ranks = np.linspace(0, 1e-3, len(sites))  # a fourth settles ties in favour of the earlier site
    tree = KDTree(np.column_stack([sites, apart * blobs[*sites.T], ranks]))
    pixel_blobs = blobs[*pixels.T].astype(int)
    queries = np.column_stack([np.nan_to_num(aims), apart * pixel_blobs, np.zeros(len(pixels))])
    _, nearest = tree.query(queries, distance_upper_bound=apart / 2)  # len(sites) where there is none
    instances = owners.max(initial=0) + pixel_blobs  # a blob without a site is one instance
    has_site = nearest < len(sites)
    instances[has_site] = owners[nearest[has_site]]
    return instances


def fuse_cores(blobs: np.ndarray, interior: np.ndarray, min_core: float) -> np.ndarray:
    """The paper's fusion: each core is an instance, and its blob's other pixels join the nearest core."""
    from skimage.segmentation import find_boundaries

    cores = find_cores(blobs, interior, min_core)
    rims = np.argwhere(find_boundaries(cores, mode="inner"))  # [M, 2]: a core's nearest pixel is always on its rim
    loose = np.argwhere((blobs > 0) & (cores == 0))
    cores[*loose.T] = nearest_owners(blobs, loose, loose, rims, owners=cores[*rims.T])
    return cores


def flood_cores(classes: np.ndarray, blobs: np.ndarray, depth: np.ndarray, level: float, min_core: float) -> np.ndarray:
    """Ours: a watershed from the cores that are deeper than `level`, so two objects meet in the valley between them."""
    from skimage.segmentation import watershed

    cores = find_cores(blobs, depth > level, min_core)
    shallower = (find_cores(blobs, depth > factor * level, min_core) for factor in (2 / 3, 1 / 3))
    # An object that does not reach `level` gets its core further down.
    for regions in itertools.chain(shallower, [blobs]):
        is_new = (regions > 0) & ~np.isin(regions, regions[cores > 0])
        cores[is_new] = cores.max() + regions[is_new]
    for kind in np.unique(classes[blobs > 0]):  # one class at a time, so that no core spreads into another's blob
        inside = classes == kind
        cores[inside] = watershed(-depth, cores, mask=inside)[inside]
    return cores


# From an image of any size to its segments

TILE_OVERLAP = 48  # pixels of the view that two tiles share


def scale_to_cover(size: Sequence[float], view: Sequence[int]) -> float:
    return max(view[0] / size[0], view[1] / size[1])


def snap_to_edges(probabilities: Tensor, image: Tensor, rounds: int) -> Tensor:
    """Average probabilities [C, H, W] among neighbours of like colour in image [3, H, W].

    Outlines from 14-pixel patches then move onto the picture's own edges.
    """
    height, width = image.shape[1:]

    def neighbours(maps: Tensor) -> Iterator[Tensor]:
        """The maps, shifted by 2 and by 5 pixels in each of eight directions."""
        padded = F.pad(maps, [5] * 4, "replicate")
        for reach in (2, 5):
            for top, left in itertools.product((5 - reach, 5, 5 + reach), repeat=2):
                if (top, left) != (5, 5):
                    yield padded[:, top : top + height, left : left + width]

    distances = [(other - image).abs().mean(0) for other in neighbours(image)]
    differences = torch.stack(distances)  # [16, H, W]
    tolerance = differences.mean(0) / 2 + 0.002  # relative, so that it works in shade too
    weights = (-differences / tolerance).softmax(0)
    for _ in range(rounds):
        weighted = map(torch.mul, weights, neighbours(probabilities))
        probabilities = functools.reduce(torch.add, weighted)
    return probabilities


def view_maps(model: Teacher | Student, image: np.ndarray, view: list[int], size: list[int], cfg: Any) -> Tensor:
    """The maps [C, *size] of a whole scene, or of one tile."""
    maps = model.maps(image, view, size, cfg)
    if cfg.mirror:
        mirror_image = np.fliplr(image).copy()
        mirrored = model.maps(mirror_image, view, size, cfg).flip(2)
        if cfg.stage == 2:
            mirrored[-1] *= -1  # dx
        maps = (maps + mirrored) / 2
    if cfg.snap:
        classes = len(model.categories)
        pixels = model.input_of(image, size)[0]
        maps[:classes] = snap_to_edges(maps[:classes], pixels, cfg.snap)
    return maps


def scene_maps(model: Teacher | Student, image: np.ndarray, cfg: Any) -> Tensor:
    """The whole image is scaled to cover the view."""
    own_size = image.shape[:2]
    scale = min(scale_to_cover(own_size, cfg.view), 4 * max(cfg.view) / max(own_size))  # a thin strip has its bound
    learned = model.facts["pixel_scale"]
    if scale < min(learned, 1) / 2 and model.is_thing.any():
        warn_once(
            "large images are shrunk to the view, and small objects in them are lost; "
            f"for a wider field of objects as large as in training, give --pixel_scale={learned:.3g}"
        )
    view = scaled_size(own_size, scale)
    if cfg.stage == 2:
        return view_maps(model, image, view, view, cfg)
    finest = [math.ceil(side * model.fineness(cfg)) for side in view]
    return view_maps(model, image, view, np.minimum(finest, own_size).tolist(), cfg)


def tiled_maps(model: Teacher | Student, image: np.ndarray, cfg: Any) -> Iterator[Tensor]:
    """The image is resized to the size of its maps, and cut into tiles. Each is seen `fineness` times smaller."""
    fineness = model.fineness(cfg)
    height, width = scaled_size(image.shape[:2], model.tile_scale(cfg) * fineness)
    image = resize(image, height, width)
    tile = [max(round((model.tile_side or side) * fineness), 4) for side in cfg.view]
    overlap = max(min(round(TILE_OVERLAP * fineness), min(tile) // 4), 1)

    def run(row: slice, column: slice) -> Tensor:
        size = [row.stop - row.start, column.stop - column.start]
        return view_maps(model, image[row, column], scaled_size(size, 1 / fineness), size, cfg)

    largest = [1.3 * side for side in tile]  # a little over saves a whole row of tiles
    return blend_tiles(run, (height, width), largest, overlap)


def is_colourless(image: np.ndarray) -> bool:
    return bool(np.ptp(image[::4, ::4], axis=2).max() <= 2)  # JPEG may round the channels apart


def image_maps(model: Teacher | Student, image: np.ndarray, cfg: Any) -> Iterable[Tensor]:
    """An image's maps in bands of rows, so that a large one's class probabilities are never held all at once."""
    return tiled_maps(model, image, cfg) if model.tile_scale(cfg) else [scene_maps(model, image, cfg)]


def join_bands(bands: Iterable[Tensor], count: int) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Each pixel's likeliest of `count` classes, its probability, and the maps that follow the classes'."""
    classes = []
    probabilities = []
    extras = []
    for band in bands:
        probability, likeliest = band[:count].max(0)
        classes.append(likeliest.short().cpu().numpy())
        probabilities.append(probability.cpu().numpy())
        extras.append(band[count:].to("cpu", copy=True))  # a view would keep the whole band alive
    return np.concatenate(classes), np.concatenate(probabilities), torch.cat(extras, 1)


def to_segments(model: Teacher | Student, bands: Iterable, size: tuple, cfg: Any) -> tuple[Panoptic, np.ndarray]:
    """Segments at the image's `size`, and each one's mean class probability. Instances are found across all tiles."""
    classes, probability, extra = join_bands(bands, len(model.categories))
    unit_area = model.unit_area(cfg, classes.size)
    min_area = model.thresholds(cfg)["min_area"] * unit_area  # pixels of the maps
    instances = model.instances(classes, extra, min_area, cfg)
    del extra  # 0.2 GB at 16 megapixels
    ids, kinds, crowd = from_maps(classes, instances, model.is_thing)

    # Void: segments that are small or unsure, and the thing pixels that found no instance.
    areas = np.bincount(ids.ravel(), minlength=len(kinds))
    sums = np.bincount(ids.ravel(), probability.ravel(), len(kinds))
    confidences = sums / areas.clip(min=1)
    is_small = areas < np.where(model.is_thing[kinds], min_area, cfg.min_stuff_area * unit_area)
    is_sure = confidences >= model.thresholds(cfg)["min_confidence"]
    ids[(is_small | ~is_sure | crowd)[ids]] = 0
    ids = resize(ids, size[0], size[1], nearest=True)
    return Panoptic(ids, kinds, np.zeros_like(crowd)), confidences


# ---- Shape. A model maps an image to a curve: a polynomial in arc length s, in metres in the robot's base frame
# A Rig is OpenCV's camera model, the robot's length and radius, and a crop. The crop, resized, is the model's "view".


def curve_length(curve: np.ndarray | list) -> float:
    steps = np.diff(curve, axis=0)
    return float(np.linalg.norm(steps, axis=1).sum())


def has_robots_length(curve: np.ndarray, lengths: list[float]) -> bool:
    shortest, longest = lengths
    return 0.9 * shortest < curve_length(curve) < 1.1 * longest


def rig_from_facts(facts: dict) -> Rig | None:
    """The rig that a checkpoint was trained for. None if it knew no calibration."""
    if not facts.get("rig"):
        return None
    vectors: dict = {key: tuple(value) for key, value in facts["rig"].items() if isinstance(value, list)}
    return Rig(**facts["rig"] | vectors)


def curve_basis(s: Tensor, degree: int) -> Tensor:
    """Legendre polynomials of 2s - 1, in a last dimension. They span the powers of s but are well conditioned."""
    x = 2 * s - 1
    terms = [torch.ones_like(s), 2 * s - 1]
    for n in range(1, degree):  # Bonnet's recursion
        scaled = (2 * n + 1) * x * terms[n] - n * terms[n - 1]
        terms.append(scaled / (n + 1))
    return torch.stack(terms, -1)


def with_coordinates(image: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """[B, 3, H, W] to [B, 5, H, W]: each column's u and each row's v, before the colours."""
    planes = torch.stack(torch.meshgrid(u, v, indexing="xy"))  # [2, H, W]
    planes = planes.expand(len(image), -1, -1, -1)
    return torch.cat([planes, image], 1).contiguous(memory_format=torch.channels_last)


# The paper's network


class LeakyBlock(nn.Module):
    """MoSSNet's residual block: [B, inputs, H, W] to [B, outputs, H, W]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.LeakyReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
        )
        projection = nn.Sequential(  # made even where unused, so that a seed's later layers start the same
            nn.Conv2d(inputs, outputs, 1),
            nn.BatchNorm2d(outputs),
        )
        self.skip = projection if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.main(x) + self.skip(x))


class VoteDecoder(nn.Module):
    """The encoder's maps, finest first, to [B, outputs, h, w]. Each level doubles the side and joins a finer map."""

    def __init__(self, widths: list[int], stride: int, outputs: int) -> None:
        super().__init__()
        coarse_first = widths[::-1]
        levels = int(math.log2(16 / stride))
        self.blocks = nn.ModuleList()
        for level in range(levels):
            shuffled = coarse_first[level] // 4  # a pixel shuffle trades four channels for four pixels
            width = coarse_first[level + 1]
            self.blocks.append(LeakyBlock(shuffled + width, width))
        self.last = nn.Conv2d(coarse_first[levels], outputs, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        *finer_maps, x = maps
        for block, finer in zip(self.blocks, reversed(finer_maps)):
            x = F.pixel_shuffle(x, 2)
            x = block(torch.cat([x, finer], 1))
        return full_precision(self.last)(x)


class Votes(NamedTuple):
    """Each pixel says: "the point at arc length s is this one"."""

    weight: Tensor  # [B, 1, h, w] in 0..1
    s: Tensor  # [B, 1, h, w] in 0..1
    residuals: Tensor  # [B, h * w]: the points' distances from the fitted curve
    points: Tensor  # [B, h * w, 3]


def fit_curve(points: Tensor, s: Tensor, weight: Tensor, degree: int, ridge: float = 1e-8) -> tuple[Tensor, Votes]:
    """Weighted least squares in float64: points [B, 3, h, w] at arc lengths s to coefficients [B, degree + 1, 3]."""
    points = points.flatten(2).mT  # [B, h * w, 3]
    basis = curve_basis(s.flatten(1).double(), degree)  # [B, h * w, degree + 1]
    w = weight.flatten(1).double() + 1e-12  # all weights may be zero
    w = w / w.sum(1, keepdim=True)  # so that the ridge means the same for any number of votes
    weighted = (basis * w[..., None]).mT
    identity = torch.eye(degree + 1, dtype=basis.dtype, device=basis.device)
    gram = weighted @ basis + ridge * identity
    coefficients, _ = torch.linalg.solve_ex(gram, weighted @ points.double())  # solve() would wait for the device
    residuals = (basis @ coefficients - points).norm(dim=2)
    return coefficients, Votes(weight, s, residuals, points)


class MoSSNet(nn.Module):
    """An image [B, 3, size, size] to coefficients [B, degree + 1, 3], and the votes that they were fitted to.

    One encoder feeds three decoders. As published: width 64, degree 4, size 128 and a vote at every pixel (stride 1).
    """

    in_metres = True  # it gives the curve itself, and no offset from the mean curve

    def __init__(self, width: int, degree: int, size: int, stride: int) -> None:
        super().__init__()
        self.degree = degree
        self.entry = nn.Sequential(
            nn.Conv2d(5, width, 1),
            nn.LeakyReLU(),
        )
        self.stem = Residual(
            nn.Conv2d(width, width, 3, padding=1),
            nn.LeakyReLU(),
            nn.BatchNorm2d(width),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.LeakyReLU(),
            nn.BatchNorm2d(width),
        )
        self.widths = [width, 2 * width, 4 * width, 4 * width, 4 * width]  # at 1, 2, 4, 8 and 16 pixels a cell
        self.blocks = nn.ModuleList(LeakyBlock(*pair) for pair in itertools.pairwise(self.widths))
        channels = (3, 1, 1)  # point, arc length and weight
        self.decoders = nn.ModuleList(VoteDecoder(self.widths, stride, outputs) for outputs in channels)

        # u and v span MoSS's frame of 1280x720, of which the image is the 512x512 at column 397 and row 68.
        pixels = torch.arange(size) * 512 // size
        self.u = nn.Buffer(2 * (397 + pixels) / 1279 - 1, persistent=False)
        self.v = nn.Buffer(1 - 2 * (68 + pixels) / 719, persistent=False)

    def vote(self, planes: Tensor) -> list[Tensor]:
        """Coordinates and colours [B, 5, H, W] to points [B, 3, h, w], and the logits of arc length and weight."""
        maps = [self.stem(self.entry(planes))]
        for block in self.blocks:
            maps.append(block(F.max_pool2d(maps[-1], 2)))
        votes = torch.cat([decoder(maps) for decoder in self.decoders], 1)  # [B, 5, h, w]
        return votes.split([3, 1, 1], 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Votes]:
        points, s, weight = self.vote(with_coordinates(image, self.u, self.v))
        return fit_curve(points, s.sigmoid(), weight.sigmoid(), self.degree)


# Ours: a first curve by regression, and its correction from strips of the picture


def conv_norm(inputs: int, outputs: int, act: nn.Module, stride: Any, kernel: int = 3, pad: Any = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, pad, bias=False),
        nn.BatchNorm2d(outputs),
        act,
    )


class CurveRegressor(nn.Module):
    """An image [B, 3, size, size] to the polynomial's coefficients [B, degree + 1, 3].

    Strided convolutions shrink the image 32 times, and an MLP reads the whole of the last map.
    """

    WIDTHS = (1, 2, 4, 4, 6, 6, 8)  # in units of `width`
    STRIDES = (2, 2, 2, 1, 2, 1, 2)

    def __init__(self, width: int, degree: int, size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        channels = 5  # u, v and the colours
        for times, stride in zip(self.WIDTHS, self.STRIDES):
            self.encoder += conv_norm(channels, times * width, nn.SiLU(), stride)
            channels = times * width
            size = math.ceil(size / stride)
        self.head = nn.Sequential(
            nn.Linear(channels * size * size, 16 * width),
            nn.SiLU(),
            zeroed(nn.Linear(16 * width, 3 * (degree + 1))),  # starts at the mean curve
        )

    def forward(self, image: Tensor) -> Tensor:
        u = torch.linspace(-1, 1, image.shape[3], device=image.device)
        features = self.encoder(with_coordinates(image, u, -u)).flatten(1)
        outputs = full_precision(self.head)(features)  # bf16 would round off 0.2 mm
        outputs = outputs.view(len(image), -1, 3).double()  # [B, degree + 1, 3]
        order = torch.arange(outputs.shape[1], device=image.device)[:, None]
        return outputs / 2**order / 4  # a smooth curve's terms shrink with their order


def view_grid(rig: Rig, points: Tensor) -> Tensor:
    """Points [..., 3] of the base's frame to where grid_sample finds them in the model's view: [..., 2] in -1..1."""
    columns, rows = rig.to_view(points, 2, 2)  # in a view two pixels wide, -0.5..1.5
    return (torch.stack([columns, rows], -1) - 0.5).nan_to_num()


class Strip(NamedTuple):
    """What a StripReader finds in its strip."""

    curve: Tensor  # [B, 51, 3] in metres, corrected
    on_robot: Tensor  # [B]: the logit that this curve lies on a robot
    band: Tensor  # [B, 2, PARTS] in radii: the robot's middle in each part of the strip, and its width less 2
    grid: Tensor  # [B, ROWS, COLUMNS, 2]: where the strip was cut from the image


class StripReader(nn.Module):
    """An image [B, 3, H, W] and a curve [B, 51, 3] to a better curve, from a close look along the first.

    The picture is straightened into a strip that follows the curve. If the curve is right, the robot fills a band of
    one radius on either side, from s = 0 to 1. A band off the middle means a miss to the side, one of the wrong length
    a miss along the curve, and one that widens or narrows a miss in depth: all are small, nearly linear measurements.
    """

    ROWS = 128
    COLUMNS = 32
    PARTS = 16  # stretches of the strip, base to tip: the rows of the encoder's last map
    OVERHANG = (5, 8)  # points of the curve's spacing by which the strip passes the base and the tip
    REACH = 3  # radii on either side

    def __init__(self, rig: Rig, width: int, degree: int) -> None:
        super().__init__()
        self.rig = rig
        self.camera = nn.Buffer(torch.tensor(rig.camera_position()).float(), persistent=False)
        basis = curve_basis(torch.linspace(0, 1, CURVE_POINTS, dtype=torch.float64), degree)  # [51, degree + 1]
        self.smooth = nn.Buffer((basis @ basis.pinverse()).float(), persistent=False)  # the nearest polynomial
        shrunk = basis / 2 ** torch.arange(degree + 1)  # a smooth correction's terms shrink with their order
        self.basis = nn.Buffer(shrunk.float(), persistent=False)
        relu = nn.ReLU(inplace=True)
        self.encoder = nn.Sequential(
            conv_norm(3, width, relu, stride=(4, 2), kernel=4, pad=(0, 1)),  # [B, width, 32, 16]
            conv_norm(width, 2 * width, relu, stride=(2, 1)),  # [B, 2 * width, 16, 16]
            conv_norm(2 * width, 2 * width, relu, stride=(1, 2)),  # [B, 2 * width, 16, 8]
            conv_norm(2 * width, 3 * width, relu, stride=(1, 2)),  # [B, 3 * width, 16, 4]
        )
        self.part = nn.Linear(3 * width * 4, 2 * width)  # the first two outputs are the band's middle and width
        self.head = nn.Sequential(
            nn.Linear(self.PARTS * 2 * width + 3 * 10, 8 * width),  # the parts, and ten tangents of the curve
            nn.SiLU(),
            nn.Linear(8 * width, 8 * width),
            nn.SiLU(),
        )
        self.last = zeroed(nn.Linear(8 * width, 1 + 3 * (degree + 1)))  # starts as no correction

    @full_precision
    def follow(self, curve: Tensor) -> tuple[Tensor, Tensor]:
        """The strip's grid, and at each point the unit vectors along, across and away from the camera [B, 51, 3, 3]."""
        before, after = self.OVERHANG
        steps = torch.arange(1, after + 1, device=curve.device)[:, None]
        links = curve.diff(dim=1)  # [B, 50, 3]; the first and the last are repeated straight on
        lead_in = curve[:, :1] - steps[:before].flip(0) * links[:, :1]
        lead_out = curve[:, -1:] + steps * links[:, -1:]
        points = torch.cat([lead_in, curve, lead_out], 1)  # [B, 64, 3]
        away = F.normalize(points - self.camera, dim=2)
        (tangents,) = torch.gradient(points, dim=1)
        across = F.normalize(torch.linalg.cross(away, tangents), dim=2)
        along = torch.linalg.cross(across, away)
        reach = self.REACH * self.rig.radius * across
        sides = torch.stack([points - reach, points + reach], 2)  # [B, 64, 2, 3]
        borders = view_grid(self.rig, sides).movedim(3, 1)  # [B, 2, 64, 2]
        grid = F.interpolate(borders, (self.ROWS, self.COLUMNS), mode="bilinear", align_corners=True)
        axes = torch.stack([along, across, away], 2)
        return grid.movedim(1, 3), axes[:, before:-after]

    @full_precision
    def correct(self, features: Tensor, curve: Tensor, grid: Tensor, axes: Tensor) -> Strip:
        parts = self.part(features.movedim(1, 3).flatten(2))  # [B, PARTS, 2 * width]
        band = parts[..., :2].mT / 4  # so that the head feels a change of a few per cent
        tangents = curve[:, ::5].diff(dim=1) * 20 / self.rig.length  # [B, 10, 3], each of length 2
        inputs = torch.cat([parts.flatten(1), tangents.flatten(1)], 1)
        outputs = self.last(self.head(inputs))
        coefficients = outputs[:, 1:].unflatten(1, (-1, 3))  # [B, degree + 1, 3]
        moves = self.basis @ coefficients * self.rig.length / 16  # [B, 51, 3]: along, across and away
        corrected = curve + (moves[..., None] * axes).sum(2)
        return Strip(self.smooth @ corrected, outputs[:, 0], band, grid)

    def forward(self, image: Tensor, curve: Tensor) -> Strip:
        curve = curve.detach().float()  # each pass learns from its own loss
        grid, axes = self.follow(curve)
        strip = F.grid_sample(image, grid, align_corners=False)  # [B, 3, ROWS, COLUMNS]
        strip = strip - strip.mean((2, 3), keepdim=True)
        strip = F.layer_norm(strip, strip.shape[1:], eps=1e-3)  # a faint robot then looks like a clear one
        features = self.encoder(strip.contiguous(memory_format=torch.channels_last))
        return self.correct(features, curve, grid, axes)


class ShapeReading(NamedTuple):
    """Everything that a ShapeModel makes of a batch."""

    curves: list[Tensor]  # [B, 51, 3] in metres: the network's, and then each strip's correction of it
    votes: Votes | None  # MoSSNet's
    strips: list[Strip]  # one for each correction


class ShapeModel(nn.Module):
    """An image [B, 3, H, W] to a ShapeReading, whose last curve is the answer.

    `net` is any module that maps the image to coefficients [B, terms, 3], alone or with its Votes. They are those of
    `curve_basis`, for the curve's offset from the mean curve, in robot lengths. With a rig, `passes` strip readers
    correct the curve in turn, and `net` sees the image `zoom` times smaller. `facts` is what a checkpoint keeps of its
    data: "mean_curve", the robot's least and greatest "lengths", "is_moss", and perhaps a "rig" and a "threshold".
    """

    SURE_LOGIT = 4  # the threshold that does for any robot: 98 %, as some things in photos look much like one

    def __init__(self, net: nn.Module, facts: dict, passes: int, zoom: int, width: int, degree: int) -> None:
        super().__init__()
        self.net = net
        self.facts = facts
        self.rig = rig_from_facts(facts)
        readers = [StripReader(self.rig, width, degree) for _ in range(passes)] if self.rig else []
        self.readers = nn.ModuleList(readers)
        self.zoom = zoom if readers else 1
        self.length = curve_length(facts["mean_curve"])  # metres
        self.mean_curve = nn.Buffer(torch.tensor(facts["mean_curve"], dtype=torch.float64), persistent=False)

    def read(self, image: Tensor) -> ShapeReading:
        every = slice(self.zoom // 2, None, self.zoom)  # unfiltered, as the strips see the detail
        output = self.net(image[:, :, every, every])
        coefficients, votes = output if isinstance(output, tuple) else (output, None)
        s = torch.linspace(0, 1, CURVE_POINTS, dtype=torch.float64, device=image.device)
        basis = curve_basis(s, degree=coefficients.shape[1] - 1)  # [51, terms]
        if getattr(self.net, "in_metres", False):
            curves = [basis @ coefficients]
        else:
            curves = [self.mean_curve + self.length * basis @ coefficients.double()]
        strips = []
        for reader in self.readers:
            strips.append(reader(image, curves[-1]))
            curves.append(strips[-1].curve.double())
        return ShapeReading(curves, votes, strips)

    forward = read

    @property
    def threshold(self) -> float:
        """The last strip's logit above which a curve lies on a robot. Training chooses it for the rig."""
        return self.facts.get("threshold", self.SURE_LOGIT)

    def is_ok(self, reading: ShapeReading) -> bool:
        """Whether the answer for one image is as long as the robot and, as far as the strips can tell, lies on it."""
        curve = reading.curves[-1][0].cpu().numpy()
        on_robot = not reading.strips or bool(reading.strips[-1].on_robot[0] > self.threshold)
        return on_robot and has_robots_length(curve, self.facts["lengths"])
