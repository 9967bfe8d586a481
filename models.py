"""Every network, what runs it on a picture of any size, and the loading of pretrained weights.

Images are float RGB [B, 3, H, W] in 0..1. Contents, each under a `# ----` banner:

    Shared blocks            conversions, resampling, pretrained weights, ResNet, U-Net, DINOv2
    Harmonization            the colour filters, and the networks that give their arguments
    Homography               geometry, the matcher and its search, the published estimators
    Interpolation            warps and optical flow, the backbones, tiling
    Panoptic segmentation    teacher, student, and the step from their maps to instances
    Shape                    curves, and the networks that regress them or vote for them
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from configurator import UserError

T = TypeVar("T")
AnyModule = TypeVar("AnyModule", bound=nn.Module)


# ---- Shared blocks


def to_tensor(image: np.ndarray, device: torch.device) -> Tensor:
    """uint8 [H, W, C] to float [1, C, H, W]."""
    pixels = torch.tensor(np.ascontiguousarray(image), device=device)
    return to_float(pixels[None])


def to_float(images: Tensor) -> Tensor:
    """uint8 [..., H, W, C] to float [..., C, H, W]."""
    return images.movedim(-1, -3).contiguous() / 255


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


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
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
        return resize(x, [math.ceil(height / 2), math.ceil(width / 2)])
    return F.avg_pool2d(x, 2, ceil_mode=True)


def double(x: Tensor, like: Tensor) -> Tensor:
    """The way back from `halve`, to the size of `like`."""
    height, width = like.shape[2:]
    return F.interpolate(x, scale_factor=2, mode="bilinear")[..., :height, :width]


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


def refuse_stray_parameters(objective: nn.Module, model: nn.Module) -> None:
    """Only the model is optimised and saved, so a trainable parameter elsewhere in the objective would be lost."""
    owned = set(model.parameters())
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad and parameter not in owned:
            raise UserError(f"Objective.{name} would not be trained or saved; add it to the model, or freeze it")


def read_pretrained(name: str) -> dict[str, Tensor]:
    """The tensors of a Hugging Face model, or of a local .safetensors file or its folder."""
    from safetensors.torch import load_file

    path = Path(name)
    try:
        if path.is_dir():
            path = path / "model.safetensors"
        elif not path.exists() and path.suffix != ".safetensors":
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            known = try_to_load_from_cache(name, "model.safetensors")  # asks no server
            path = Path(known if isinstance(known, str) else hf_hub_download(name, "model.safetensors"))
        return load_file(path)
    except Exception as error:  # the hub client and the file reader raise many kinds
        raise UserError(
            f"{name}: cannot load these weights ({type(error).__name__}); without a network, copy the model's "
            "model.safetensors from huggingface.co and give its path as --weights"
        ) from error


def load_pretrained(module: nn.Module, name: str, rename: Callable[[str], str] = str, skip: tuple = ()) -> None:
    """Fill all of `module` but `skip` with pretrained weights. `rename` turns their keys into ours."""
    weights = {rename(key): value for key, value in read_pretrained(name).items()}
    for key, value in module.state_dict().items():
        if key in skip:
            continue
        if key not in weights or weights[key].shape != value.shape:
            raise UserError(f"{name}: these weights do not fit the model, at {key}")
        value.copy_(weights[key])


class BasicBlock(nn.Module):
    """ResNet's block: two convolutions, added to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()  # empty, it is the identity
        if stride > 1 or inputs != outputs:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        change = F.relu(self.bn1(self.conv1(x)))
        change = self.bn2(self.conv2(change))
        return F.relu(change + self.downsample(x))


class ResNet(nn.Module):
    """ResNet-18 or -34 through its first `stages`: [B, inputs, H, W] to [B, width, H / s, W / s], s = 2^(stages + 1).

    With other than 3 input channels, the stem stays random when the weights are loaded.
    """

    BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}  # in each stage

    def __init__(self, depth: int = 18, inputs: int = 3, stages: int = 4, weights: str = "") -> None:
        super().__init__()
        self.width = 64  # of the output
        self.conv1 = nn.Conv2d(inputs, self.width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(self.width)
        self.layers = nn.Sequential()
        for stage, count in enumerate(self.BLOCKS[depth][:stages]):
            width = 64 * 2**stage
            blocks = nn.Sequential(BasicBlock(self.width, width, stride=2 if stage else 1))
            for _ in range(count - 1):
                blocks.append(BasicBlock(width, width))
            self.layers.append(blocks)
            self.width = width
        if weights:
            load_pretrained(self, weights, self.rename, skip=() if inputs == 3 else ("conv1.weight",))

    @staticmethod
    def rename(key: str) -> str:
        """timm's layer1.0.conv1.weight is our layers.0.0.conv1.weight."""
        part, _, rest = key.partition(".")
        if not part.startswith("layer"):
            return key
        stage = int(part.removeprefix("layer")) - 1
        return f"layers.{stage}.{rest}"

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        x = F.relu(self.bn1(self.conv1(x)))
        x = F.max_pool2d(x, 3, stride=2, padding=1)
        return self.layers(x)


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
    its own features again. `context` channels from another network may join at the bottom.
    """

    def __init__(self, inputs: int, outputs: int, depth: int, width: int, norm: bool = False, context: int = 0) -> None:
        super().__init__()
        widths = [min(width * 2**level, 512) for level in range(depth)]
        self.down = nn.ModuleList()
        for above, level in itertools.pairwise([inputs, *widths]):
            self.down.append(convolutions(above, level, level, norm=norm))
        self.bottom = convolutions(widths[-1] + context, widths[-1], norm=norm)
        self.narrow = nn.ModuleList()
        for level, below in itertools.pairwise(widths):
            self.narrow.append(nn.Conv2d(below, level, 3, padding=1))
        self.up = nn.ModuleList()
        for level in widths[:-1]:
            self.up.append(convolutions(2 * level, level, level, norm=norm))
        self.last = nn.Conv2d(width, outputs, 3, padding=1)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            x = block(halve(x) if level else x)
            skips.append(x)
        if context is not None:
            x = torch.cat([x, resize(context, x.shape[2:])], 1)
        x = self.bottom(x)
        for level in reversed(range(len(self.up))):
            x = self.narrow[level](double(x, skips[level]))
            x = self.up[level](torch.cat([x, skips[level]], 1))
        return self.last(x)


class DinoBlock(nn.Module):
    """A transformer block with a learned scale on each branch. Tokens [B, N, width] in and out."""

    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        # attention
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.dense = nn.Linear(width, width)
        # MLP
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        # how much of each branch is added
        self.scale1 = nn.Parameter(torch.ones(width))
        self.scale2 = nn.Parameter(torch.ones(width))

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.HEAD_WIDTH)).transpose(1, 2)  # [B, heads, N, HEAD_WIDTH]

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        query = self.split_heads(self.query(normed))
        key = self.split_heads(self.key(normed))
        value = self.split_heads(self.value(normed))
        attended = F.scaled_dot_product_attention(query, key, value)
        attended = attended.transpose(1, 2).flatten(2)  # [B, N, width]
        x = x + self.scale1 * self.dense(attended)

        hidden = F.gelu(self.fc1(self.norm2(x)))
        return x + self.scale2 * self.fc2(hidden)


class Dino(nn.Module):
    """DINOv2, frozen: an image [B, 3, H, W] to what each of its patches shows, [B, width, H / 14, W / 14].

    `tiny` is random, for tests and for trying things without a download.
    """

    SIZES = {"tiny": (64, 1), "small": (384, 12), "base": (768, 12)}  # width, blocks
    PATCH = 14  # pixels
    GRID = 37  # patches along a side of the learned position embeddings

    def __init__(self, size: str, weights: str = "") -> None:
        super().__init__()
        self.width, depth = self.SIZES[size]
        self.projection = nn.Conv2d(3, self.width, self.PATCH, stride=self.PATCH)
        self.layernorm = nn.LayerNorm(self.width, eps=1e-6)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + self.GRID**2, self.width))
        self.layer = nn.Sequential(*(DinoBlock(self.width) for _ in range(depth)))
        self.requires_grad_(False)
        if weights:
            load_pretrained(self, weights, self.rename)

    @staticmethod
    def rename(key: str) -> str:
        """Our keys are Hugging Face's without their wrappers."""
        wrappers = r"^embeddings\.|patch_embeddings\.|encoder\.|attention\.|output\.|mlp\.|layer_|\.lambda1"
        return re.sub(wrappers, "", key)

    def tokens(self, x: Tensor, normed: bool = True) -> Tensor:
        """[B, 1 + patches, width], the class token first. x is normalised, and its sides are multiples of 14."""
        patches = self.projection(x)  # [B, width, rows, columns]
        positions = self.position_embeddings[:, 1:].mT.unflatten(2, (self.GRID, self.GRID))
        if patches.shape[2:] != positions.shape[2:]:
            scale = [(side + 0.1) / self.GRID for side in patches.shape[2:]]  # the 0.1 is DINOv2's own
            positions = F.interpolate(positions, scale_factor=scale, mode="bicubic")
        first = self.cls_token + self.position_embeddings[:, :1]
        rest = (patches + positions).flatten(2).mT  # [B, patches, width]
        tokens = self.layer(torch.cat([first.expand(len(x), -1, -1), rest], 1))
        return self.layernorm(tokens) if normed else tokens

    def forward(self, image: Tensor, normed: bool = True) -> Tensor:
        """With normed=False, the features are taken before the last LayerNorm."""
        rows = max(round(image.shape[2] / self.PATCH), 1)
        columns = max(round(image.shape[3] / self.PATCH), 1)
        image = resize(image, (self.PATCH * rows, self.PATCH * columns))
        tokens = self.tokens(imagenet_normalize(image), normed)
        return tokens[:, 1:].mT.unflatten(2, (rows, columns))


# ---- Harmonization: six white-box filters, and networks that read their arguments off a composite

FILTERS = ("temperature", "brightness", "contrast", "saturation", "highlight", "shadow")
EPS = 1e-6


def temperature_gains(x: Tensor, mean: Tensor) -> Tensor:
    """The gain of each channel [B, 3, 1, 1] that warms (x > 0) or cools a frame whose colour is `mean`."""
    cool = torch.where(x < 0, -x, 0)  # unlike abs or relu, this pair has a slope at 0
    warm = torch.where(x < 0, 0, x)
    shifted = mean + torch.cat([cool, (cool + warm) / 2, warm], 1)
    to_grey_after = shifted.mean(1, keepdim=True) / (shifted + EPS)
    to_grey_before = mean.mean(1, keepdim=True) / (mean + EPS)
    return (1 + to_grey_after - to_grey_before).clamp(min=0.1)  # a strong tint would make a gain negative


def saturate(image: Tensor, x: Tensor) -> Tensor:
    """Move each pixel away from its own grey (x > 0), at most to full saturation, or towards it."""
    high = image.amax(1, keepdim=True)
    low = image.amin(1, keepdim=True)
    light = (high + low) / 2
    saturation = (high - low) / (2 * torch.minimum(light, 1 - light) + EPS)  # as in HSL
    gain = torch.where(x < 0, 1 + x, 1 / (torch.maximum(saturation, 1 - x) + EPS))
    return torch.lerp(light, image, gain)


def raise_to(image: Tensor, exponent: Tensor) -> Tensor:
    return ((image + 1e-9).log() * exponent).exp()  # faster than pow


@full_precision
def apply_filter(name: str, image: Tensor, x: Tensor, mean: Tensor) -> Tensor:
    """One filter. x [B, 1, 1, 1] is in -1..1; mean [B, 3, 1, 1] is the colour of the whole frame that it acts on."""
    if name == "temperature":
        out = image * temperature_gains(x, mean)
    elif name == "brightness":
        out = image * torch.where(x < 0, 1 + x, 1 / (1 - x + EPS))
    elif name == "contrast":
        gain = torch.where(x < 0, 1 + x, 1 / (1 - x * 254 / 255))
        pivot = mean.mean(1, keepdim=True)
        out = torch.addcmul((1 - gain) * pivot, image, gain)  # pivot + gain * (image - pivot)
    elif name == "saturation":
        out = saturate(image, x)
    elif name == "highlight":
        out = 1 - raise_to(1 - image, 1 + x)
    else:  # shadow
        out = raise_to(image, 1 - x)
    return out.clamp(0, 1)


def filter_stages(image: Tensor, arguments: Tensor, order: tuple[str, ...] = FILTERS) -> list[Tensor]:
    """The whole frame before the first filter and after each one. arguments: [B, 6]."""
    stages = [image]
    for name in order:
        x = arguments[:, FILTERS.index(name), None, None, None]
        image = apply_filter(name, image, x, image.mean((2, 3), keepdim=True))
        stages.append(image)
    return stages


def colour_map(image: np.ndarray, arguments: Tensor) -> Callable[[Tensor], Tensor]:
    """The six filters as one map from colour to colour, with their statistics frozen from `image`."""
    stride = max(min(image.shape[:2]) // 256, 1)  # a thumbnail's means are within a level of the image's
    thumbnail = to_tensor(image[stride // 2 :: stride, stride // 2 :: stride], arguments.device)
    means = [stage.mean((2, 3), keepdim=True) for stage in filter_stages(thumbnail, arguments)]

    def apply(colours: Tensor) -> Tensor:
        for name, x, mean in zip(FILTERS, arguments.view(-1, 1, 1, 1, 1), means):
            colours = apply_filter(name, colours, x, mean)
        return colours

    return apply


def colour_cube(image: np.ndarray, arguments: Tensor, side: int = 33) -> np.ndarray:
    """That map on a lattice: [side, side, side, 3], indexed blue, green, red."""
    axis = torch.linspace(0, 1, side, device=arguments.device)
    blue, green, red = torch.meshgrid(axis, axis, axis, indexing="ij")
    lattice = torch.stack([red, green, blue])  # [3, side, side, side]
    apply = colour_map(image, arguments)
    colours = apply(lattice.view(1, 3, side, -1)).view_as(lattice)
    return colours.permute(1, 2, 3, 0).cpu().numpy()


def harmonize(image: np.ndarray, mask: np.ndarray, arguments: Tensor) -> np.ndarray:
    """Filter an image of any size under its mask, in strips that fit the processor's cache."""
    apply = colour_map(image, arguments)
    result = image.copy()
    strip_pixels = 2**22 if arguments.is_cuda else 2**17
    rows = max(strip_pixels // image.shape[1], 1)
    for top in range(0, len(image), rows):
        columns = np.flatnonzero(mask[top : top + rows].any(0))
        if len(columns) == 0:
            continue
        strip = np.s_[top : top + rows, columns[0] : columns[-1] + 1]
        pixels = to_tensor(image[strip], arguments.device)
        alpha = to_tensor(mask[strip][..., None], arguments.device)
        result[strip] = to_image(torch.lerp(pixels, apply(pixels), alpha))
    return result


@full_precision
def pick_pixels(weight: Tensor, count: int) -> Tensor:
    """`count` pixels [B, count, 1, 2], spread evenly over the mass of `weight` [B, 1, H, W]."""
    mass = (weight.flatten(1).double() + 1e-9).cumsum(1)  # with no weight at all, every pixel counts alike
    steps = (torch.arange(count, device=weight.device) + 0.5) / count
    index = torch.searchsorted(mass, steps * mass[:, -1:])  # [B, count]
    width = weight.shape[3]
    return torch.stack([index % width, index // width], -1)[:, :, None].float()


def edge_lines(mask: Tensor, count: int, offsets: tuple[float, ...]) -> Tensor:
    """Points [B, count, offsets, 2] on short lines across the mask's edge. Positive offsets (pixels) lie inside."""
    padded = F.pad(mask, (1, 1, 1, 1), mode="replicate")
    across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    down = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    slope = torch.cat([across, down], 1)  # [B, 2, H, W]
    edge = pick_pixels(slope.square().sum(1, keepdim=True), count)  # [B, count, 1, 2]

    around = edge + constant([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], edge)  # five pixels steady the direction
    normal = F.normalize(sample(slope, around).sum(3), dim=1)  # [B, 2, count]
    normal = normal.mT[:, :, None]  # [B, count, 1, 2]
    cover = sample(mask, edge)[:, 0, :, :, None]
    edge = edge + (0.5 - cover) * normal  # onto the mask's half-way line
    return edge + constant(offsets, edge)[:, None] * normal


def region_colours(image: Tensor, region: Tensor, count: int) -> Tensor:
    """Opponent colours [B, count, 3] of pixels spread evenly over a region."""
    pixels = sample(image, pick_pixels(region, count))  # [B, 3, count, 1]
    return SeamNet.opponent(pixels[..., 0])


class SetPool(nn.Module):
    """Describe a set of points [B, N, inputs] by weighted means of learned features [B, width]."""

    def __init__(self, inputs: int, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.points = mlp(inputs, width, width, width + heads)

    def forward(self, points: Tensor) -> Tensor:
        out = self.points(points)
        attention = out[..., : self.heads].softmax(1)  # [B, N, heads]
        values = out[..., self.heads :].unflatten(2, (self.heads, -1))  # [B, N, heads, width / heads]
        return (attention[..., None] * values).sum(1).flatten(1)


class SeamNet(nn.Module):
    """A composite [B, 3, H, W] and its mask [B, 1, H, W] to unbounded arguments [B, outputs].

    It reads the colours inside the mask, outside it, and along short lines across its edge.
    Wherever one surface continues across the edge, the step in colour there is the change to undo.
    The network never sees a whole object, so it has little to memorise in a small training set.
    """

    OFFSETS = (-6.0, -3.0, -1.8, -0.7, 0.7, 1.8, 3.0, 6.0)  # pixels along the edge's normal

    def __init__(self, outputs: int, width: int = 64, points: int = 192) -> None:
        super().__init__()
        self.points = points
        moments = 12  # deviation and mean of three channels, inside and outside
        stops = len(self.OFFSETS)
        line = 3 * stops + 3 * (stops - 1) + stops  # colours, the steps between them, and the mask
        self.seam = SetPool(line + moments, width)
        self.inside = SetPool(3, width // 2)
        self.outside = SetPool(3, width // 2)
        self.head = mlp(2 * width + moments, 2 * width, 2 * width, outputs)
        zeroed(self.head[-1])

    @staticmethod
    def opponent(rgb: Tensor) -> Tensor:
        """Brightness and two colour differences, each of about unit spread. [B, 3, ...] to [B, ..., 3]."""
        red, green, blue = rgb.unbind(1)
        brightness = (red + green + blue) * 1.3 - 1.8
        warmth = (red - blue) * 6
        greenness = (2 * green - red - blue) * 6
        return torch.stack([brightness, warmth, greenness], -1)

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        inside = region_colours(image, mask, self.points)  # [B, points, 3]
        outside = region_colours(image, 1 - mask, self.points)
        moments = torch.cat([*torch.std_mean(inside, 1), *torch.std_mean(outside, 1)], 1)  # [B, 12]

        lines = edge_lines(mask, self.points, self.OFFSETS)
        colours = self.opponent(sample(image, lines))  # [B, points, offsets, 3]
        steps = 3 * colours.diff(dim=2)
        cover = sample(mask, lines)[:, 0] - 0.5  # [B, points, offsets]
        context = moments[:, None].expand(-1, self.points, -1)
        seam = torch.cat([colours.flatten(2), steps.flatten(2), cover, context], 2)

        pooled = [self.seam(seam), self.inside(inside), self.outside(outside), moments]
        return self.head(torch.cat(pooled, 1))


class CascadeNet(nn.Module):
    """A composite [B, 3, H, W] and its mask [B, 1, H, W] to unbounded arguments [B, outputs].

    ResNet-18, pooled inside and outside the mask, feeds Harmonizer's cascade regressor, in which each argument
    sees the state of the one before.
    """

    def __init__(self, outputs: int, weights: str = "", width: int = 160) -> None:
        super().__init__()
        self.encoder = ResNet(18, weights=weights)
        self.shared = nn.Linear(3 * 512, width)
        self.first = nn.Linear(3 * 512, width)
        self.colours = mlp(24, width, width)  # ImageNet taught the encoder to ignore the very casts that matter here
        self.links = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(outputs))
        self.heads = nn.ModuleList(zeroed(nn.Linear(width, 1)) for _ in range(outputs))

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        features = self.encoder(imagenet_normalize(image))  # [B, 512, H / 32, W / 32]

        # Colour statistics inside, outside, and on both sides of the edge.
        near = F.avg_pool2d(mask, 3, 1, 1, count_include_pad=False)
        moments: list[Tensor] = []
        for region in (mask, 1 - mask, mask * (1 - near), (1 - mask) * near):
            moments += torch.std_mean(region_colours(image, region, 256), 1)
        colours = self.colours(2 * torch.cat(moments, 1))

        cover = F.adaptive_avg_pool2d(mask, features.shape[2:])
        inside = (features * cover).sum((2, 3)) / (cover.sum((2, 3)) + 1e-3)
        outside = (features * (1 - cover)).sum((2, 3)) / ((1 - cover).sum((2, 3)) + 1e-3)
        pooled = torch.cat([inside, outside, inside - outside], 1)  # [B, 3 * 512]

        shared = self.shared(pooled / 4) + 4 * colours  # the factors let the few colours weigh as much as the rest
        state = self.first(pooled / 4)
        arguments = []
        for link, head in zip(self.links, self.heads):
            state = F.silu(link(torch.cat([shared, state], 1)))  # without an activation the cascade is one matrix
            arguments.append(head(state))
        return torch.cat(arguments, 1)


# ---- Homography. Every estimator maps (fixed, moving) to estimates of H, such that fixed(x) = moving(H x)
# Points are (x, y) with pixel centres on the integers. Sizes are (height, width). Matrices are [B, 3, 3] float64.


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """[height, width, 2]: each pixel's (x, y)."""
    xs = torch.arange(width, device=like.device, dtype=like.dtype)
    ys = torch.arange(height, device=like.device, dtype=like.dtype)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def corners_of(image: Tensor) -> Tensor:
    """[B, 4, 2], clockwise from the top left, at the width and height themselves as the papers have them."""
    height, width = image.shape[2:]
    corners = [[0, 0], [width, 0], [width, height], [0, height]]
    like = image.new_empty(0, dtype=torch.float64)
    return constant(corners, like).expand(len(image), 4, 2)


def project(H: Tensor, points: Tensor) -> Tensor:
    """H [B, 3, 3] applied to points [B or 1, N, 2]. In float64, which autocast and TF32 leave alone."""
    mapped = points.double() @ H[:, :, :2].mT + H[:, None, :, 2]  # [B, N, 3]
    depth = mapped[..., 2:]
    return mapped[..., :2] / torch.where(depth.abs() < 1e-8, 1e-8, depth)


def fit_homography(points: Tensor, moved: Tensor, size: float, weight: Tensor | None = None) -> Tensor:
    """Weighted least squares from points to moved, [B, N, 2] within about 0..size. Degenerate input stays finite."""
    points, moved = torch.broadcast_tensors(points, moved)
    x, y = (2 * points.double() / size - 1).unbind(-1)  # in -1..1, where the equations are well conditioned
    u, v = (2 * moved.double() / size - 1).unbind(-1)

    # Each point gives two linear equations in the eight unknowns of H - I.
    one = torch.ones_like(x)
    zero = torch.zeros_like(x)
    for_u = [x, y, one, zero, zero, zero, -u * x, -u * y]
    for_v = [zero, zero, zero, x, y, one, -v * x, -v * y]
    rows = torch.cat([torch.stack(for_u, 1), torch.stack(for_v, 1)], 2)  # [B, 8, 2N]
    weight = one if weight is None else weight / (weight.mean(1, keepdim=True) + 1e-12)
    weighted = rows * weight.repeat(1, 2)[:, None]
    ridge = 1e-9 * torch.eye(8, dtype=x.dtype, device=x.device)  # pulls towards the identity
    normal_matrix = weighted @ rows.mT + ridge  # [B, 8, 8]
    shifts = torch.cat([u - x, v - y], 1)[..., None]  # [B, 2N, 1]
    solution, _ = torch.linalg.solve_ex(normal_matrix, weighted @ shifts)  # _ex: no wait for the device

    to_unit = constant([[2 / size, 0, -1], [0, 2 / size, -1], [0, 0, 1]], x)
    to_pixels = constant([[size / 2, 0, size / 2], [0, size / 2, size / 2], [0, 0, 1]], x)
    change = F.pad(solution[..., 0], (0, 1)).view(-1, 3, 3)
    return to_pixels @ (change @ to_unit + to_unit)


def warp(image: Tensor, H: Tensor, size: Sequence[int], padding: str = "zeros") -> Tensor:
    """The image of the given size whose pixel x shows image(H x)."""
    height, width = size
    pixels = pixel_grid(height, width, H).view(1, -1, 2)
    points = project(H, pixels).view(-1, height, width, 2)
    return sample(image.expand(len(H), -1, -1, -1), points, padding)


def standard_grey(image: Tensor) -> Tensor:
    """RGB [B, 3, H, W] to grey [B, 1, H, W], standardised by the mean and deviation that biHomE uses."""
    grey = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
    return (grey - 0.443) / 0.129


class Matches(NamedTuple):
    """One round of the matcher, in the frame of the fixed image, after the moving one was warped by `start`."""

    start: Tensor  # [B, 3, 3]
    stride: int  # pixels between cells
    cells: Tensor  # [1, N, 2] centres
    offsets: Tensor  # [B, N, 2] pixels
    log_scales: Tensor  # [B, N]: the offsets' expected error
    logits: Tensor  # [B, N, window * window]
    inside: Tensor  # [B, N]: does the moving image reach this cell?
    features: tuple[Tensor, ...] = ()  # of the fixed and of the warped image, [B, C, rows, columns]


class Estimate(NamedTuple):
    H: Tensor  # [B, 3, 3] float64
    points: Tensor  # [B, N, 2]: where a label supervises it
    moved: Tensor  # [B, N, 2]: where it sends those points
    matches: Matches | None = None


BLOCK = 8  # cells on a side of the blocks that `correlate` multiplies at once


def cut_blocks(maps: Tensor, side: int) -> Tensor:
    """[B, C, H, W] to [B * blocks, side * side, C]: squares of that side, one every BLOCK cells."""
    squares = maps.unfold(2, side, BLOCK).unfold(3, side, BLOCK)  # [B, C, rows, columns, side, side]
    return squares.permute(0, 2, 3, 4, 5, 1).reshape(-1, side * side, maps.shape[1])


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
    windows = products.gather(2, (origins[:, None] + window).expand(len(products), -1, -1))
    windows = windows.view(batch, (height + bottom) // BLOCK, (width + right) // BLOCK, BLOCK, BLOCK, -1)
    windows = windows.transpose(2, 3).reshape(batch, height + bottom, width + right, -1)
    return windows[:, :height, :width]


class InstanceNorm(nn.GroupNorm):
    """One group for each channel. On a CPU its backward pass is up to eight times slower with the channels last."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous() if x.requires_grad else x)


def feature_layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    kernel = 2 + stride  # 4 at stride 2, so that a cell is centred on its pixels
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False),
        InstanceNorm(outputs),
        nn.ReLU(inplace=True),
    )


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
    H to the matches by weighted least squares. Only the features, and the trust in each match, are learned.
    """

    RADII = {8: 5, 4: 2}  # cells searched at each stride
    SHARPNESS = 15  # turns cosine similarities into logits

    def __init__(self, width: int = 32, deep: bool = False) -> None:
        super().__init__()
        self.to_4 = nn.Sequential(
            feature_layer(3, width // 2, stride=2),
            feature_layer(width // 2, width, stride=2),
            feature_layer(width, width),
        )
        self.to_8 = nn.Sequential(
            feature_layer(width, 2 * width, stride=2),
            feature_layer(2 * width, 2 * width),
        )
        self.context = nn.ModuleList()  # residual; with them a cell sees 78 pixels across, without them 46
        if deep:
            self.context.append(feature_layer(2 * width, 2 * width))
            self.context.append(feature_layer(2 * width, 2 * width))
        self.outputs = nn.ModuleDict()  # by stride
        self.outputs["4"] = nn.Conv2d(width, width, 1)
        self.outputs["8"] = nn.Conv2d(2 * width, 2 * width, 1)
        self.heads = nn.ModuleDict()
        self.heads["4"] = offset_head(self.RADII[4], width)
        self.heads["8"] = offset_head(self.RADII[8], 3 * width // 2)

    def encode(self, image: Tensor, *strides: int) -> dict[int, Tensor]:
        """Unit-length features by stride, blind to the order of the colour channels and to gain and offset."""
        high = image.amax(1)
        low = image.amin(1)
        median = image.sum(1) - high - low
        x = torch.stack([high, median, low], -1)  # [B, H, W, 3]
        x = F.layer_norm(x, x.shape[1:], eps=1e-4)
        maps = {4: self.to_4(x.permute(0, 3, 1, 2))}  # channels last
        if 8 in strides:
            maps[8] = self.to_8(maps[4])
            for layer in self.context:
                maps[8] = maps[8] + layer(maps[8])
        features = {}
        for stride in set(strides):
            raw = self.outputs[str(stride)](maps[stride])
            if self.context:
                raw = raw - raw.mean((2, 3), keepdim=True)  # what all cells share tells none apart
            features[stride] = F.normalize(raw.float(), dim=1)
        return features

    def match(self, fixed: Tensor, warped: Tensor, start: Tensor, limits: Sequence[int], stride: int) -> Matches:
        """Find each cell of the features `fixed` in `warped`: an image of size `limits`, seen through `start`."""
        radius = self.RADII[stride]
        height, width = fixed.shape[2:]
        cells = (pixel_grid(height, width, fixed).view(1, -1, 2) + 0.5) * stride - 0.5
        reached = project(start, cells)
        last_pixel = constant(limits[::-1], reached) - 1
        inside = ((reached > 0) & (reached < last_pixel)).all(2).float()
        seen = inside.view(-1, height, width, 1)

        moving = self.encode(warped, stride)[stride] * seen.permute(0, 3, 1, 2)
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

    def iterate(
        self, fixed: Tensor, look: Callable[[Tensor], Tensor], limits: Sequence[int], H: Tensor, strides: tuple
    ) -> list[Estimate]:
        """Improve H once for each stride. look(H) is the moving image, of size `limits`, warped by H."""
        features = self.encode(fixed, *strides)
        size = max(fixed.shape[2:])
        corners = corners_of(fixed)
        estimates = []
        for stride in strides:
            start = H.detach()  # each round learns on its own
            found = self.match(features[stride], look(start), start, limits, stride)
            change = fit_matches(found, size)
            tame = (project(change, corners) - corners).abs().amax((1, 2)) < size  # a wild fit is worse than none
            H = torch.where(tame[:, None, None], start @ change, start)
            estimates.append(Estimate(H, corners, project(H, corners), found))
        return estimates

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        identity = torch.eye(3, dtype=torch.float64, device=fixed.device).expand(len(fixed), 3, 3)
        strides = (8, 8, 4) if self.training else (8, 8, 8, 8, 4, 4, 4, 4)
        look = functools.partial(warp, moving, size=fixed.shape[2:], padding="border")
        return self.iterate(fixed, look, moving.shape[2:], identity, strides)


def stretch(source: Sequence[int], target: Sequence[int], device: torch.device) -> Tensor:
    """[1, 3, 3] from the pixels of a `source` (height, width) to those of a `target` that shows the same."""
    x = target[1] / source[1]
    y = target[0] / source[0]
    return torch.tensor([[[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]]], dtype=torch.float64, device=device)


class Pyramid:
    """An image that can be looked at through any homography, blurred to suit the scale."""

    def __init__(self, image: np.ndarray, device: torch.device) -> None:
        self.image = image  # uint8 [H, W, 3]
        self.size = image.shape[:2]
        self.device = device
        self.levels: dict[int, Tensor] = {}  # made when needed; each has half the pixels of the one before

    def level(self, number: int) -> Tensor:
        if number not in self.levels:
            height, width = (math.ceil(side / 2 ** (number / 2)) for side in self.size)
            self.levels[number] = to_tensor(data.resize(self.image, height, width), self.device)
        return self.levels[number]

    def look(self, matrices: Tensor, size: tuple[int, int]) -> Tensor:
        """[B, 3, height, width]: views whose pixel x shows image(H x)."""
        middle_pixel = constant([[[0, 0], [1, 0], [0, 1]]], matrices) + constant(size[::-1], matrices) / 2
        views = []
        for H in matrices.split(1):
            area = project(H, middle_pixel)[0].diff(dim=0).det().abs()  # in the image's pixels
            image = self.level(int(math.log2(area.nan_to_num(1).clamp(1, 1e8).item())))
            to_level = stretch(self.size, image.shape[2:], self.device)
            views.append(warp(image, to_level @ H, size, "border"))
        return torch.cat(views)


def refine(model: Matcher, near: Pyramid, far: Pyramid, H: Tensor, side: int, strides: tuple) -> tuple[Tensor, float]:
    """Improve each guess H [N, 3, 3] from near to far on a side x side view. Returns the best, and its confidence."""
    view = stretch((side, side), near.size, H.device)
    fixed = near.look(view, (side, side)).expand(len(H), -1, -1, -1)
    look = functools.partial(far.look, size=(side, side))
    last = model.iterate(fixed, look, far.size, H @ view, strides)[-1]
    assert last.matches is not None
    logits = last.matches.logits
    inside = last.matches.inside
    centred = logits.argmax(2) == logits.shape[2] // 2  # cells whose best match is the one that H gives them
    shares = (centred * inside).sum(1) / inside.sum(1).clamp(min=inside.shape[1] / 2)
    confidence, best = shares.max(0)
    return last.H[best][None] @ view.inverse(), confidence.item()


def centred_features(model: Matcher, views: Tensor) -> Tensor:
    maps = model.encode(views, 8)[8]
    return F.normalize(maps - maps.mean((2, 3), keepdim=True), dim=1)


def search(model: Matcher, near: Pyramid, far: Pyramid, keep: int = 6) -> Tensor:
    """Guesses of where the middle of `near` lies in `far`, by correlation over 16 turns and zooms of 1 to 4."""
    # As complex numbers: a view of 96 pixels, turned about the middle of `near`.
    turns = min(near.size) / 96 * np.exp(2j * np.pi * np.arange(16) / 16)
    origins = (near.size[1] - 1 + 1j * (near.size[0] - 1)) / 2 - turns * (47.5 + 47.5j)
    rows = [[[t.real, -t.imag, o.real], [t.imag, t.real, o.imag], [0, 0, 1]] for t, o in zip(turns, origins)]
    to_near = torch.tensor(rows, dtype=torch.float64, device=near.device)
    templates = centred_features(model, near.look(to_near, (96, 96)))[..., 2:10, 2:10]
    guesses = []
    for zoom in 2 ** np.arange(0, 2.1, 0.5):
        height, width = (min(8 * round(12 * zoom * side / min(far.size)), 1024) for side in far.size)
        to_far = stretch((height, width), far.size, far.device)
        features = centred_features(model, far.look(to_far, (height, width)))
        heat = F.conv2d(features, templates, padding=2)[0]  # [turns, rows, columns]
        peaks, places = heat.flatten(1).max(1)
        for turn, (peak, place) in enumerate(zip(peaks, places)):
            row, column = divmod(int(place), heat.shape[2])
            shift = constant([[1, 0, 8 * (column - 4)], [0, 1, 8 * (row - 4)], [0, 0, 1]], to_far)
            guesses.append((float(peak), to_far @ shift @ to_near[turn].inverse()))
    guesses.sort(key=lambda guess: -guess[0])
    return torch.cat([H for _, H in guesses[:keep]])


def match_photos(model: Matcher, first: Pyramid, second: Pyramid, size: int) -> tuple[Tensor, float]:
    """Start from the whole frames; if that is doubtful, search both ways round; then refine on larger views."""
    strides = (8, 8, 8, 8, 4, 4, 8)
    near = first
    far = second
    H, confidence = refine(model, near, far, stretch(near.size, far.size, near.device), size, strides)
    if confidence < 0.6:
        for one, other in ((first, second), (second, first)):
            guesses = torch.cat([stretch(one.size, other.size, one.device), search(model, one, other)])
            found, agreement = refine(model, one, other, guesses, size, strides)
            if agreement > confidence:
                H = found
                confidence = agreement
                near = one
                far = other
    H, _ = refine(model, near, far, H, size, (4, 4))
    for side in (2 * size, 4 * size):
        if side <= max(near.size):
            H, _ = refine(model, near, far, H, side, (8, 4, 4))
    if near is second:
        H, _ = torch.linalg.inv_ex(H)
    return H, confidence


def content_layers(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers


class ContentNet(nn.Module):
    """Zhang's two small nets, from grey [B, 1, H, W] to that shape: a feature image, and a mask of what to trust."""

    def __init__(self, learn_mask: bool) -> None:
        super().__init__()
        self.features = content_layers(1, 4, 8, 1)
        self.mask_net = content_layers(1, 4, 8, 16, 32, 1)[:-1] if learn_mask else None  # a sigmoid for the last ReLU

    def mask(self, grey: Tensor) -> Tensor:
        if self.mask_net is None:
            return torch.ones_like(grey)
        return self.mask_net(grey).sigmoid()


class CornerRegressor(nn.Module):
    """DeTone: two patches [B, 3, H, W] to one estimate. A ResNet reads both in grey and gives the corners' offsets.

    With a ContentNet in front it is Zhang's network.
    """

    def __init__(self, depth: int, weights: str, content: ContentNet | None = None) -> None:
        super().__init__()
        self.content = content
        self.encoder = ResNet(depth, inputs=2, weights=weights)
        self.head = nn.Linear(512, 8)

    def forward(self, fixed: Tensor, moving: Tensor) -> list[Estimate]:
        greys = standard_grey(torch.cat([moving, fixed]))  # [2B, 1, H, W]
        if self.content:
            greys = self.content.features(greys) * self.content.mask(greys)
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
        super().__init__()
        self.encoder = ResNet(depth, inputs=2, stages=3, weights=weights)  # 256 channels at stride 16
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


# ---- Interpolation
# A backbone maps frames [B, 2 or 4, 3, H, W] and a time t [B, 1, 1, 1] in 0..1 to the frame [B, 3, H, W] that lies
# between the middle two, which are called a and b. A flow is [B, 2, H, W], x first, in pixels of its own grid.


@full_precision
def backwarp(image: Tensor, flow: Tensor) -> Tensor:
    """image(p + flow(p)) at every pixel p of the flow's grid. The image may be finer than that grid."""
    height, width = flow.shape[2:]
    xs = (2 * torch.arange(width, device=flow.device, dtype=flow.dtype) + 1) / width - 1  # pixel centres in -1..1
    ys = (2 * torch.arange(height, device=flow.device, dtype=flow.dtype) + 1) / height - 1
    xs = xs.add(flow[:, 0], alpha=2 / width)  # [B, H, W]
    ys = ys[:, None].add(flow[:, 1], alpha=2 / height)
    grid = torch.stack([xs, ys], -1).nan_to_num()
    return F.grid_sample(image, grid, padding_mode="border", align_corners=False)


def blur(x: Tensor, times: int = 1) -> Tensor:
    """By the kernel [1, 2, 1] / 4 along both axes."""
    for _ in range(times):
        x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        x = (x[..., 2:] + x[..., :-2]).add(x[..., 1:-1], alpha=2)
        x = (x[..., 2:, :] + x[..., :-2, :]).add(x[..., 1:-1, :], alpha=2) / 16
    return x


def cubic_quarter(centre: Tensor, near: Tensor, far: Tensor, behind: Tensor) -> Tensor:
    """The bicubic value a quarter of a pixel from `centre`, towards `near` and `far`."""
    value = centre * (225 / 256)
    value.add_(near, alpha=67 / 256)
    value.sub_(far, alpha=9 / 256)
    return value.sub_(behind, alpha=27 / 256)


def enlarge(x: Tensor) -> Tensor:
    """To twice the size, as F.interpolate's bicubic mode does it, in a fifth of its time on a CPU."""
    x = F.pad(x, (2, 2, 2, 2), mode="replicate")
    for axis in (3, 2):
        length = x.shape[axis] - 4
        far_left, left, centre, right, far_right = (x.narrow(axis, start, length) for start in range(5))
        even = cubic_quarter(centre, left, far_left, right)
        odd = cubic_quarter(centre, right, far_right, left)
        x = torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)  # interleaved
    return x


def neighbours(x: Tensor, *distances: int) -> list[Tensor]:
    """x, and x as seen from each distance to the right, left, below and above."""
    height, width = x.shape[2:]
    margin = max(distances)
    padded = F.pad(x, (margin, margin, margin, margin), mode="replicate")
    views = [x]
    for distance in distances:
        for dy, dx in ((0, distance), (0, -distance), (distance, 0), (-distance, 0)):
            top = margin + dy
            left = margin + dx
            views.append(padded[..., top : top + height, left : left + width])
    return views


def mismatch(a: Tensor, b: Tensor, flows: list[Tensor], t: Tensor | float) -> Tensor:
    """[B, len(flows), H, W]: how much the two frames differ along each flow."""
    count = len(flows)
    stacked = torch.stack(flows)  # [count, B, 2, H, W]
    paths = torch.cat([-t * stacked, (1 - t) * stacked]).flatten(0, 1)
    frames = torch.cat([a] * count + [b] * count)  # as one batch, which is what grid_sample runs in parallel
    from_a, from_b = backwarp(frames, paths).chunk(2)
    errors = (from_a - from_b).abs().mean(1)  # [count * B, H, W]
    return errors.unflatten(0, (count, -1)).transpose(0, 1)


def lucas_kanade(a: Tensor, b: Tensor, flow: Tensor, t: Tensor | float) -> Tensor:
    """Refit the flow in each window, linearising every pixel about its own flow so that noise does not build up."""
    from_a, from_b = backwarp(torch.cat([a, b]), torch.cat([-t * flow, (1 - t) * flow])).chunk(2)
    _, right, left, below, above = neighbours(from_a + from_b, 1)
    dx = (right - left) / 4  # the slope of their mean
    dy = (below - above) / 4
    error = from_a - from_b
    trust = 1 / (1 + error.square().mean(1, keepdim=True) / 0.01)  # occluded pixels count for little
    error = error + dx * flow[:, :1] + dy * flow[:, 1:]  # what it would be with no flow

    # Least squares in each window: [[xx, xy], [xy, yy]] @ flow = [xe, ye].
    products = [dx * dx, dx * dy, dy * dy, dx * error, dy * error]
    means = torch.stack([product.mean(1) for product in products], 1)  # over the colours: [B, 5, H, W]
    xx, xy, yy, xe, ye = blur(means * trust, 5).unbind(1)
    prior = 2e-5  # flat regions keep their neighbourhood's flow
    smooth = blur(flow, 1)
    xx = xx + prior
    yy = yy + prior
    xe = xe + prior * smooth[:, 0]
    ye = ye + prior * smooth[:, 1]
    determinant = xx * yy - xy * xy
    return torch.stack([yy * xe - xy * ye, xx * ye - xy * xe], 1) / determinant[:, None]


@torch.no_grad()
@full_precision
def estimate_flow(a: Tensor, b: Tensor, t: Tensor | float) -> Tensor:
    """The motion from a to b through each pixel at time t, coarse to fine. Nothing in it is learned."""
    if min(a.shape[2:]) > 10:
        coarse = estimate_flow(halve(blur(a)), halve(blur(b)), t)
        flow = 2 * double(coarse, a)
    else:
        flow = torch.zeros_like(a[:, :1]).repeat(1, 2, 1, 1)
    for distance in (6, 2):  # let good flows spread across the edges that the coarser level blurred
        options = neighbours(flow, distance)
        costs = blur(mismatch(a, b, options, t), 2)  # [B, 5, H, W]
        weights = (-300 * costs).softmax(1)
        flow = (torch.stack(options, 1) * weights[:, :, None]).sum(1)
        flow = lucas_kanade(a, b, flow, t)
    return flow


def is_cut(a: Tensor, b: Tensor) -> bool:
    """Do two frames [1, 3, H, W] still disagree in their structure once motion is allowed for?"""
    a = F.adaptive_avg_pool2d(a, (72, 96))
    b = F.adaptive_avg_pool2d(b, (72, 96))
    flow = blur(estimate_flow(a, b, 0.5), 8)  # stiff, or it would bend any picture into any other
    from_a = backwarp(a, -flow / 2)
    from_b = backwarp(b, flow / 2)
    detail_a = from_a - blur(from_a, 16)
    detail_b = from_b - blur(from_b, 16)
    likeness = F.cosine_similarity(detail_a.flatten(), detail_b.flatten(), dim=0)
    difference = (from_a - from_b).abs().mean()
    return bool(likeness < 0.45 and difference > 0.05)


def magnitude(x: Tensor, floor: float) -> Tensor:
    """[B, 1, H, W]: the size of a difference, on a log scale that suits a network's input."""
    return (x.abs().mean(1, keepdim=True) / floor).log1p() / 2


def trunk(inputs: int, outputs: int, depth: int, width: int) -> UNet:
    """A U-Net whose signal survives its depth, and whose output starts at zero."""
    net = UNet(inputs, outputs, depth, width)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            zeroed(layer)  # for its bias
            nn.init.kaiming_normal_(layer.weight, 0.1)
    zeroed(net.last)
    return net


@torch.no_grad()
def estimate_motion(frames: Tensor, t: Tensor) -> Tensor:
    """[B, 3, 2, H / 2, W / 2]: the flows of the three gaps between four frames, along each pixel's path."""
    small = [halve(frame) for frame in frames.unbind(1)]
    if len(small) == 2:
        flow = estimate_flow(small[0], small[1], t)
        return flow[:, None].expand(-1, 3, -1, -1, -1)
    flow = estimate_flow(small[1], small[2], t)
    starts = halve(torch.cat([small[0], small[2]]))  # the two outer gaps as one batch, at a quarter of the size
    ends = halve(torch.cat([small[1], small[3]]))
    before, after = (2 * double(estimate_flow(starts, ends, 0.5), flow)).chunk(2)
    before = backwarp(before, -(t + 0.5) * flow)  # read where the pixel is in the middle of that gap
    after = backwarp(after, (1.5 - t) * flow)
    return torch.stack([before, flow, after], 1)


class MotionNet(nn.Module):
    """Four frames, or two, and t to the frame at t. Takes computed motion, and learns how far to trust it.

    Each pixel blends the warps along nine candidate flows: its own, and eight neighbours'. A U-Net at quarter size,
    the planner, weighs these and bends their paths by the acceleration. A small net at half size, the finisher, then
    sharpens, blurs, or borrows from the outer frames.
    """

    # The planner's outputs: a logit for each frame and candidate, a shift in each frame, a gain for each estimate of
    # acceleration, how much the candidates' costs count, and notes to the finisher.
    PLAN = [2 * 9, 2 * 2, 3, 1, 8]

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.planner = trunk(48, sum(self.PLAN), 3, width)
        self.finisher = trunk(16, 6, 1, 16)
        nn.init.normal_(self.planner.last.weight[-8:], std=0.1)  # the notes: zeros on both sides would never learn

    @staticmethod
    def accelerations(early: Tensor, late: Tensor, errors: Tensor, real: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Three estimates of acceleration [B, 3, 2, H / 4, W / 4], and cues about them.

        `early` and `late` are the changes of flow at a and at b. They are noisy, so they are averaged over a near
        and a wide neighbourhood, where the frames agree.
        """
        trust = (-2 * blur(errors, 2).mean(1, keepdim=True)).exp()
        pooled = halve(torch.cat([early * trust, late * trust, trust], 1))
        near = blur(pooled, 2)
        wide = double(blur(halve(pooled), 12), pooled)
        near = near[:, :4] / near[:, 4:]  # early, then late: [B, 4, H / 4, W / 4]
        wide = wide[:, :4] / wide[:, 4:]
        agreement = 2 * (wide[:, :2] * wide[:, 2:]).sum(1, keepdim=True)
        steady = agreement / (wide.square().sum(1, keepdim=True) + 0.01)  # 1 if early equals late; -1 in a shake
        count = (real[0] + real[1]).clamp(min=1)
        near_mean = (near[:, :2] + near[:, 2:]) / count
        wide_mean = (wide[:, :2] + wide[:, 2:]) / count
        cues = [
            steady,
            magnitude(near_mean, 0.1),
            magnitude(wide_mean, 0.1),
            magnitude(near - wide, 0.1),
            magnitude(wide[:, :2] - wide[:, 2:], 0.1),
            wide_mean.asinh(),
            (near_mean - wide_mean).asinh(),
            magnitude(near[:, :2] - near[:, 2:], 0.1),
        ]
        return torch.stack([wide_mean, near_mean - wide_mean, steady * wide_mean], 1), cues

    @staticmethod
    @torch.no_grad()
    def inspect(frames: Tensor, t: Tensor, motion: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """The planner's input, each candidate's cost, the accelerations, and each pixel's path to the four frames."""
        small = [halve(frame) for frame in frames.unbind(1)]
        before, flow, after = motion.unbind(1)
        real = []  # 1 if that outer frame exists, 0 if it repeats its neighbour, as at the ends of a clip
        for first, second in ((small[0], small[1]), (small[2], small[3])):
            differs = (first != second).flatten(1).any(1)
            real.append(differs.view(-1, 1, 1, 1).to(flow.dtype))
        paths = [-t * flow - before * real[0], -t * flow, (1 - t) * flow, (1 - t) * flow + after * real[1]]
        seen = backwarp(torch.cat(small), torch.cat(paths)).chunk(4)
        errors = torch.cat([magnitude(first - second, 0.01) for first, second in itertools.pairwise(seen)], 1)
        options = neighbours(flow, 2, 6)
        costs = blur(mismatch(small[1], small[2], options, t), 2)  # [B, 9, H / 2, W / 2]
        early = (flow - before) * real[0]
        late = (after - flow) * real[1]
        accelerations, acceleration_cues = MotionNet.accelerations(early, late, errors, real)

        differences = [option - flow for option in options[1:]]
        fine_cues = [
            (costs / 0.01).log1p() - 1,
            errors - 0.5,
            torch.cat([flow / 4, *differences], 1).asinh(),
            seen[1] + seen[2] - 1,  # colour
            magnitude(seen[1] - blur(seen[1]), 0.01),  # texture
            magnitude(flow, 0.5),  # speed
        ]
        constants = (torch.cat([*real, t], 1) - 0.5).expand(-1, -1, *accelerations.shape[3:])
        cues = torch.cat([halve(torch.cat(fine_cues, 1)), *acceleration_cues, constants], 1)  # [B, 48, H / 4, W / 4]
        return cues, costs, accelerations, paths

    @staticmethod
    def warp(a: Tensor, b: Tensor, t: Tensor, flow: Tensor, moves: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """What a and what b add to the blend: each one's warps along the nine candidates, weighted and summed."""
        both = enlarge(torch.cat([a, b]))  # one batch of 2B; enlarged, because a bilinear warp blurs
        reach = torch.cat([-t, 1 - t])
        candidates = neighbours(2 * double(flow, a).repeat(2, 1, 1, 1), 4, 12)
        shares = double(torch.cat(weights.chunk(2, 1)), a).split(1, 1)  # nine of [2B, 1, H, W]
        sums = torch.zeros_like(a).repeat(2, 1, 1, 1)
        for candidate, share in zip(candidates, shares):
            path = torch.addcmul(moves, candidate, reach)
            sums = torch.addcmul(sums, backwarp(both, path), share)
            moves = moves.detach()  # the first candidate's gradient will do
        return sums.chunk(2)

    def finish(self, blend: Tensor, changes: list[Tensor], hints: list[Tensor]) -> Tensor:
        """Add as much of each change as the finisher asks for."""
        sizes = [halve(magnitude(change.detach(), 0.005)) for change in changes]
        amounts = self.finisher(torch.cat([*sizes, *hints], 1)).to(blend.dtype).contiguous() / 4
        for change, amount in zip(changes, double(amounts, blend).split(1, 1)):
            blend = torch.addcmul(blend, change.detach(), amount)
        return blend

    def forward(self, frames: Tensor, t: Tensor, motion: Tensor | None = None) -> Tensor:
        if motion is None and not self.training and torch.equal(frames[:, ::3], frames[:, 1:3]):
            # A clip of two frames: the time saved on outer frames buys a finer level of flow.
            flow = halve(estimate_flow(frames[:, 1], frames[:, 2], t)) / 2
            motion = flow[:, None].expand(-1, 3, -1, -1, -1)
        if motion is None:
            motion = estimate_motion(frames, t)
        if frames.shape[1] == 2:
            frames = frames.repeat_interleave(2, 1)
        a = frames[:, 1]
        b = frames[:, 2]

        # Plan, at quarter size.
        cues, costs, accelerations, paths = self.inspect(frames, t, motion)
        plan = self.planner(cues).to(a.dtype).contiguous()
        logits, nudges, gains, sharpness, notes = plan.split(self.PLAN, 1)
        acceleration = accelerations[:, 0] + (gains[:, :, None] * accelerations).sum(1) / 4
        bend = t * (1 - t) * acceleration  # in pixels of the whole frame
        moves = torch.cat([bend + nudge / 4 for nudge in nudges.chunk(2, 1)])  # in a, then in b
        moves = double(double(moves, costs), a)  # [2B, 2, H, W]
        penalties = 100 * double(sharpness / 4, costs).exp() * costs
        weights = (double(logits, costs) - penalties.repeat(1, 2, 1, 1)).softmax(1)  # [B, 18, H / 2, W / 2]

        # Blend, at full size.
        from_a, from_b = self.warp(a, b, t, motion[:, 1], moves, weights)
        blend = from_a + from_b
        share_of_a = weights[:, :9].sum(1, keepdim=True)

        # Finish.
        outer_frames = torch.cat([frames[:, 0], frames[:, 3]])
        outer_paths = 2 * double(torch.cat([paths[0], paths[3]]), a) + moves.detach()
        from_first, from_last = backwarp(outer_frames, outer_paths).chunk(2)
        soft = blur(blend)
        changes = [
            soft - blend,  # blur, or sharpen
            double(blur(halve(blend)), a) - soft,  # the same, an octave lower
            from_a - double(share_of_a, a) * blend,  # lean towards a
            (from_first - blend) / 4,
            (from_last - blend) / 4,
            (a.lerp(b, t) - blend) / 4,  # stand still
        ]
        hints = [(costs[:, :1] / 0.01).log1p() - 1, 4 * share_of_a - 2, double(notes, costs)]
        return self.finish(blend, changes, hints)


def flows_to_t(both: Tensor, t: Tensor) -> Tensor:
    """From the flows (a to b, b to a) to the flows (t to a, t to b), as Super SloMo approximates them."""
    forward, backward = both.chunk(2, 1)
    to_a = t * t * backward - t * (1 - t) * forward
    to_b = (1 - t) ** 2 * forward - t * (1 - t) * backward
    return torch.cat([to_a, to_b], 1)


def warp_both(a: Tensor, b: Tensor, flows: Tensor) -> list[Tensor]:
    return [backwarp(a, flows[:, :2]), backwarp(b, flows[:, 2:])]


def blend_visible(warped: list[Tensor], first: Tensor, second: Tensor, t: Tensor) -> Tensor:
    """The two warped frames, weighted by nearness in time and by how visible a pixel is in the first and second."""
    total = (1 - t) * first * warped[0] + t * second * warped[1]
    weight = (1 - t) * first + t * second
    return total / (weight + 1e-8)


class PairNet(nn.Module):
    """The published backbones read two frames. Each has its own `synthesize` and starts near their average."""

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        middle = frames.shape[1] // 2
        return self.synthesize(frames[:, middle - 1], frames[:, middle], t)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def read(net: nn.Module, *inputs: Tensor) -> Tensor:
        """A network's output for the stacked inputs, in their precision: half precision is too coarse for a flow."""
        return net(torch.cat(inputs, 1)).to(inputs[0].dtype)


class VoxelFlow(PairNet):
    """Two frames and t to the frame at t. One U-Net gives a straight path through each pixel, and a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = trunk(inputs=6, outputs=3, depth=4, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        flow, mask = self.read(self.net, a - 0.5, b - 0.5).split(2, 1)
        warped = warp_both(a, b, torch.cat([-t * flow, (1 - t) * flow], 1))
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class SuperSloMo(PairNet):
    """Two frames and t to the frame at t. One U-Net gives both flows; a second fits them to t and gives a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = trunk(inputs=6, outputs=4, depth=6, width=width)
        self.refine = trunk(inputs=20, outputs=5, depth=6, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        both = self.read(self.flow, a - 0.5, b - 0.5)
        flows = flows_to_t(both, t)
        warped = warp_both(a, b, flows)
        change, mask = self.read(self.refine, a, b, both, flows, *warped).split(4, 1)
        warped = warp_both(a, b, flows + change)
        return blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)


class RRIN(PairNet):
    """Two frames and t to the frame at t. Four U-Nets in a row: flows, their correction, masks, and a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = trunk(inputs=6, outputs=4, depth=5, width=width)
        self.refine = trunk(inputs=10, outputs=4, depth=4, width=width)
        self.mask = trunk(inputs=16, outputs=2, depth=4, width=width)
        self.residual = trunk(inputs=9, outputs=3, depth=4, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        flows = flows_to_t(self.read(self.flow, a - 0.5, b - 0.5), t)
        flows = flows + self.read(self.refine, flows, a, b)
        warped = warp_both(a, b, flows)
        first, second = self.read(self.mask, flows, a, b, *warped).sigmoid().chunk(2, 1)
        blend = blend_visible(warped, first, second, t)
        return blend + self.read(self.residual, a, b, blend) / 10


class SepConv(PairNet):
    """Two frames to their middle frame, whatever t. Each pixel filters both with separable kernels of its own."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.radius = taps // 2
        self.net = trunk(inputs=6, outputs=4 * (2 * self.radius + 1), depth=6, width=width)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        offsets = torch.arange(-self.radius, self.radius + 1, device=a.device)
        prior = 3 * offsets.abs().log1p()[:, None, None]  # the kernels start narrow
        logits = self.read(self.net, a - 0.5, b - 0.5).unflatten(1, (4, -1))  # [B, 4, taps, H, W]
        kernels = (logits - prior).softmax(2)
        out = torch.zeros_like(a)
        for frame, vertical, horizontal in ((a, kernels[:, 0], kernels[:, 1]), (b, kernels[:, 2], kernels[:, 3])):
            padded = F.pad(frame, (self.radius,) * 4, mode="replicate")
            for i in range(len(offsets)):  # row by row: the taps x taps tensor would not fit
                windows = padded[:, :, i : i + height].unfold(3, width, 1).transpose(2, 3)  # [B, 3, taps, H, W]
                row = (windows * horizontal[:, None]).sum(2)
                out = out + vertical[:, i, None] * row / 2
        return out


class DAIN(PairNet):
    """Two frames and t to the frame at t, by depth-aware projection of the flows and a warp with learned filters.

    One U-Net gives each frame's flow, depth and filters; a second corrects the blend.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = trunk(inputs=6, outputs=2 * (2 + 1 + 16), depth=6, width=width)
        self.rectify = trunk(inputs=3 + 6 + 4, outputs=3, depth=2, width=width)

    @staticmethod
    def project(flow: Tensor, log_depth: Tensor) -> Tensor:
        """Carry each pixel's flow to where it lands, and turn it round. Near things win; holes keep their own."""
        height, width = flow.shape[2:]
        landing = pixel_grid(height, width, flow) + flow.permute(0, 2, 3, 1)  # [B, H, W, 2]
        x, y = landing.nan_to_num().floor().long().flatten(1, 2).unbind(2)  # [B, HW] each
        votes = torch.cat([-flow, torch.ones_like(log_depth)], 1)  # the ones sum the weights
        nearness = (-log_depth.clamp(-8, 8)).exp()
        votes = (votes * nearness).flatten(2)  # [B, 3, HW]
        sums = 1e-6 * votes
        for u, v in ((x, y), (x + 1, y), (x, y + 1), (x + 1, y + 1)):
            inside = ((u >= 0) & (u < width) & (v >= 0) & (v < height))[:, None]
            places = torch.where(inside, (v * width + u)[:, None], 0)
            sums = sums.scatter_add(2, places.expand_as(votes), votes * inside)
        return (sums[:, :2] / sums[:, 2:]).view_as(flow)

    @staticmethod
    def adaptive_warp(image: Tensor, flow: Tensor, filters: Tensor) -> Tensor:
        """4x4 taps, each weighted by its filter value and by the bilinear weight of its quadrant."""
        base = flow.floor()
        out = torch.zeros_like(image)
        for k, (dy, dx) in enumerate(itertools.product(range(-1, 3), repeat=2)):
            part_x, part_y = (flow - base).chunk(2, 1)
            along_x = part_x if dx > 0 else 1 - part_x
            along_y = part_y if dy > 0 else 1 - part_y
            start = 1 if dx in (0, 1) and dy in (0, 1) else 0  # untrained, this is a bilinear warp
            tap = backwarp(image, base.detach() + constant([dx, dy], flow)[:, None, None])
            out = out + tap * (along_x * along_y * (filters[:, k, None] / 20 + start))
        return out

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        outputs = self.read(self.net, a - 0.5, b - 0.5).chunk(2, 1)  # for each frame: flow, log depth, filters
        flows = []
        warped = []
        for frame, out, reach in zip((a, b), outputs, (t, 1 - t)):
            flow = self.project(reach * out[:, :2], out[:, 2:3])
            flows.append(flow)
            warped.append(self.adaptive_warp(frame, flow, out[:, 3:]))
        blend = (warped[0] + warped[1]) / 2
        return blend + self.read(self.rectify, blend, *warped, *flows) / 10


class Residual(nn.Sequential):
    """Its layers, added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChannelGate(nn.Sequential):
    """Scales each channel by what its layers make of all the channels' means."""

    def forward(self, x: Tensor) -> Tensor:
        gates = super().forward(x.mean((2, 3))).sigmoid()  # [B, C]
        return x * gates[..., None, None]


def attention_block(channels: int) -> Residual:
    return Residual(
        nn.Conv2d(channels, channels, 3, 1, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(channels, channels, 3, 1, 1),
        ChannelGate(mlp(channels, math.ceil(channels / 16), channels)),
    )


class CAIN(PairNet):
    """Two frames to their middle frame, whatever t. No motion model: channel attention on 8x8 blocks of pixels."""

    def __init__(self, width: int, groups: int = 5, blocks: int = 12) -> None:
        super().__init__()
        channels = 6 * width
        body = Residual()
        for _ in range(groups):
            group = Residual(*(attention_block(channels) for _ in range(blocks)))
            group.append(nn.Conv2d(channels, channels, 3, 1, 1))
            body.append(group)
        self.net = nn.Sequential(
            nn.Conv2d(2 * 3 * 8 * 8, channels, 3, 1, 1),
            body,
            zeroed(nn.Conv2d(channels, 3 * 8 * 8, 3, 1, 1)),
        )

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        pair = torch.cat([a, b], 1)
        pair = pair - pair.mean((2, 3), keepdim=True)
        pair = F.pad(pair, (0, -width % 8, 0, -height % 8), mode="replicate")
        average = (a + b) / 2
        blocks = self.net(F.pixel_unshuffle(pair, 8))  # [B, 192, H / 8, W / 8]
        return average + F.pixel_shuffle(blocks, 8)[..., :height, :width] / 10


def tile_spans(length: int, tile: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Along one axis: each tile's span, and the weight of each place in it. Tiles overlap by a quarter."""
    count = math.ceil(max(length - tile, 0) / (0.75 * tile)) + 1
    side = math.ceil(length / (0.75 * count + 0.25))  # no larger than needed, to spare time and memory
    ramp = torch.arange(1, side + 1, device=device) / side
    fade = torch.minimum(ramp, ramp.flip(0)) ** 2
    for start in np.linspace(0, length - side, count).astype(int):
        yield slice(start, start + side), fade


def in_tiles(network: Callable[[Tensor], Tensor], frames: Tensor, tile: int) -> Tensor:
    """A backbone on frames of any size, in tiles that fade into each other."""
    height, width = frames.shape[3:]
    if max(height, width) <= tile:
        return network(frames)
    total = torch.zeros_like(frames[:, 1])
    coverage = torch.zeros_like(frames[:, 1, :1])
    for rows, down in tile_spans(height, tile, frames.device):
        for columns, across in tile_spans(width, tile, frames.device):
            total[..., rows, columns] += network(frames[..., rows, columns]) * down[:, None] * across
            coverage[..., rows, columns] += down[:, None] * across
    return total / coverage


class Adaptable(nn.Module):
    """A backbone, with what meta-learning adds to it: inner-loop rates, and L2F's attenuation of its weights."""

    def __init__(self, backbone: nn.Module, rates: str, steps: int, attenuate: bool) -> None:
        super().__init__()
        self.backbone = backbone
        tensors = list(backbone.parameters())
        self.rates = nn.ParameterList()  # one for each of those tensors, in units of inner_lr
        if rates == "meta_sgd":
            self.rates.extend(torch.ones(tensor.shape) for tensor in tensors)
        elif rates == "per_tensor":
            self.rates.extend(torch.ones(max(steps, 1)) for _ in tensors)
        if attenuate:
            self.attenuator = mlp(len(tensors), len(tensors), len(tensors))  # mean gradients to a logit for each
            self.attenuation = nn.Parameter(torch.zeros(()))


# ---- Panoptic segmentation


def sample_places(maps: Tensor, places: Tensor) -> Tensor:
    """maps [B, C, H, W] at places [B, N, 2], given as (x, y) in 0..1. Returns [B, N, C]."""
    height, width = maps.shape[2:]
    points = places[:, :, None] * constant([width, height], places) - 0.5  # [B, N, 1, 2], in pixels
    return sample(maps, points)[..., 0].mT


@full_precision
def with_local_contrast(image: Tensor, window: int) -> Tensor:
    """[B, 6, H, W]: the image, and the image less its local mean over its local deviation.

    Dim and bright objects then look alike, and a pixel's input does not depend on what else is in its tile.
    """
    cell = 8  # pixels: the statistics are smooth, so they are taken on a coarse grid
    reach = window // (2 * cell)
    moments = F.avg_pool2d(
        torch.cat([image, image**2], 1), cell, ceil_mode=True, padding=cell // 2, count_include_pad=False
    )
    moments = F.avg_pool2d(F.pad(moments, [reach] * 4, "replicate"), 2 * reach + 1, stride=1)
    mean, mean_square = moments.chunk(2, 1)
    variance = (mean_square - mean**2).mean(1, keepdim=True).clamp(min=0)  # one for all channels, so colours survive
    deviation = (variance + 0.01**2).sqrt()  # empty regions are not amplified without bound
    contrast = (image - resize(mean, image.shape[2:])) / resize(deviation, image.shape[2:])
    return torch.cat([imagenet_normalize(image), contrast], 1)


class Segmenter(nn.Module):
    """What the two stages share: what they know of their data, and a start from weights for other classes."""

    categories: list[data.Category]
    pixel_scale = 1.0  # the network's pixels for each pixel of a training image
    tiled = False  # True: any image is seen at that scale, in tiles; False: it is scaled to the view
    class_layer: str  # the name of the layer that has one output for each class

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
            data.say(f"new classes, whose outputs start fresh: {data.some(new_names)}")
        return adopted


class PointHead(nn.Module):
    """An MLP on upsampled features, evaluated at chosen points only.

    The first layer is linear, so it commutes with the upsampling and runs once a patch: the caller applies `first`.
    In: its result [B, hidden, h, w], places [B, N, 2], and optional details [B, N, D]. Out: logits [B, N, outputs].
    """

    def __init__(self, features: int, details: int, hidden: int, outputs: int, widths: Sequence[int] = ()) -> None:
        super().__init__()
        widths = widths or (hidden, hidden, 2 * hidden // 3 + 1)
        self.first = nn.Conv2d(features, widths[0], 1)
        self.rest = mlp(*widths, outputs)
        self.from_details = nn.Linear(details, widths[0], bias=False) if details else None

    def forward(self, first: Tensor, places: Tensor, details: Tensor | None) -> Tensor:
        hidden = sample_places(first, places).contiguous()  # [B, N, hidden]
        if self.from_details is not None:
            hidden = hidden + self.from_details(details)
        return self.rest(F.relu(hidden))


class Teacher(Segmenter):
    """Stage 1: a semantic and a boundary head on frozen DINOv2. A small U-Net adds what is finer than a patch.

    In: the backbone's features of a view [B, D, h, w], pixels of some part of that view [B, 3, H, W], and N points,
    as (x, y) in 0..1 both of the view (`places`) and of that part (`pixel_places`).
    Out: logits [B, N, classes + 1]. The last says that a point is in the interior of an instance, off its rim.
    """

    POINTS_AT_ONCE = 8192  # keeps the heads' activations in the processor's cache
    DETAIL_GAIN = 8  # a fresh U-Net's output is faint beside DINOv2's features

    def __init__(
        self,
        backbone: Dino,
        classes: int,
        hidden: int,
        detail: int,
        semantic_widths: Sequence[int] = (),
        boundary_widths: Sequence[int] = (),
        normed: bool = True,
        contrast_window: int = 0,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.classes = classes
        self.normed = normed  # False: the features before DINOv2's last LayerNorm
        self.contrast_window = contrast_window
        self.detail = UNet(6 if contrast_window else 3, 2 * detail, depth=3, width=detail) if detail else None
        self.semantic = PointHead(backbone.width, 2 * detail, hidden, classes, semantic_widths)
        self.boundary = PointHead(backbone.width, 2 * detail, hidden, 1, boundary_widths)
        self.class_layer = f"semantic.rest.{len(self.semantic.rest) - 1}"

    def standardize(self, pixels: Tensor) -> Tensor:
        if self.contrast_window:
            return with_local_contrast(pixels, self.contrast_window)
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
        logits = self(self.backbone(image, self.normed), image, places, places)[0]  # [height * width, classes + 1]
        probabilities = torch.cat([logits[:, :-1].softmax(1), logits[:, -1:].sigmoid()], 1)
        return probabilities.T.unflatten(1, (height, width))

    def probabilities(
        self, image: np.ndarray, view: Sequence[int], size: Sequence[int], scales: Sequence[int], device: torch.device
    ) -> Tensor:
        """[classes + 1, *size], the mean over scales. At scale n, each of n x n tiles is enlarged to the view."""
        height, width = size
        total = torch.zeros(self.classes + 1, height, width, device=device)
        for n in scales:
            for (top, bottom), (left, right) in itertools.product(equal_spans(height, n), equal_spans(width, n)):
                box = (  # in the image's own pixels
                    left * image.shape[1] / width,
                    top * image.shape[0] / height,
                    right * image.shape[1] / width,
                    bottom * image.shape[0] / height,
                )
                tile = to_tensor(data.resize(image, view[0], view[1], box), device)
                total[:, top:bottom, left:right] += self.dense(tile, bottom - top, right - left) / len(scales)
        return total


def equal_spans(length: int, count: int) -> list[tuple[int, int]]:
    """Start and stop of `count` nearly equal parts of a length, less the empty ones."""
    edges = [round(i * length / count) for i in range(count + 1)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


class Student(Segmenter):
    """Stage 2, in one pass, after Panoptic-DeepLab: a U-Net, which a backbone's features may join at the bottom.

    In: images [B, 3, H, W]. Out: class logits [B, classes, H, W], a heat map of the instances' centres [B, 1, H, W],
    and each pixel's way to its centre [B, 2, H, W], as (dy, dx) in units of the heat map's sigma.
    """

    class_layer = "semantic"

    def __init__(
        self, backbone: Dino | ResNet | None, classes: int, width: int, depth: int, contrast_window: int = 0
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.contrast_window = contrast_window
        context = backbone.width if backbone else 0
        self.unet = UNet(6 if contrast_window else 3, 2 * width, depth, width, norm=True, context=context)
        self.semantic = nn.Conv2d(2 * width, classes, 1)
        self.centre = zeroed(nn.Conv2d(2 * width, 1, 1))  # nearly all of a heat map is 0
        self.offset = nn.Conv2d(2 * width, 2, 1)

    def forward(self, image: Tensor) -> list[Tensor]:
        normed = imagenet_normalize(image)
        context = None
        if isinstance(self.backbone, Dino):
            context = self.backbone(image)  # it normalises by itself
        elif self.backbone:
            context = self.backbone(normed)
        pixels = with_local_contrast(image, self.contrast_window) if self.contrast_window else normed
        hidden = F.relu(self.unet(pixels, context))  # [B, 2 * width, H, W]
        return [head(hidden).float() for head in (self.semantic, self.centre, self.offset)]


def fading_spans(length: int, tile: int, overlap: int) -> list[tuple[slice, Tensor]]:
    """Overlapping parts of a length, each about `tile` long, with weights that fade to their ends and sum to 1."""
    count = max(math.ceil((length - overlap) / (1.3 * tile - overlap)), 1)  # a little over saves a whole row of tiles
    spans = [slice(start, stop + overlap) for start, stop in equal_spans(length - overlap, count)]
    if count == 1:
        return [(slice(0, length), torch.ones(length))]
    fades = []
    total = torch.zeros(length)
    for span in spans:
        steps = torch.arange(1.0, span.stop - span.start + 1)
        fades.append(torch.minimum(steps, steps.flip(0)).clamp(max=overlap) ** 2)  # a tile's rim is least sure
        total[span] += fades[-1]
    return [(span, fade / total[span]) for span, fade in zip(spans, fades)]


def blend_tiles(
    run: Callable[[np.ndarray], Tensor], image: np.ndarray, tile: Sequence[int], overlap: int
) -> Iterator[Tensor]:
    """Blend the maps [C, h, w] that `run` gives for each tile. Yields finished rows [C, n, W], from the top down."""
    height, width = image.shape[:2]
    row_spans = fading_spans(height, tile[0], overlap)
    column_spans = fading_spans(width, tile[1], overlap)
    unfinished = None  # the rows that this band shares with the one above
    for rows, row_weights in row_spans:
        band = torch.empty(0)
        for columns, column_weights in column_spans:
            maps = run(image[rows, columns])
            if columns.start == 0:
                band = maps.new_zeros(len(maps), maps.shape[1], width)
            band[:, :, columns] += maps * (row_weights[:, None] * column_weights).to(maps.device)
        if unfinished is not None:
            band[:, :overlap] += unfinished
        unfinished = band[:, -overlap:]
        yield band if rows.stop == height else band[:, :-overlap]


components = data.components  # label files need it too


def nearest(points: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """For each of points [N, 2], the index of the nearest of sites [M, 2]."""
    if len(points) > 4096 and len(sites) > 256:  # a large field: halve it, and drop the sites out of each half's reach
        found = np.zeros(len(points), int)
        order = points[:, np.ptp(points, axis=0).argmax()].argsort()
        for half in np.array_split(order, 2):
            middle = points[half].mean(0)
            radius = np.linalg.norm(points[half] - middle, axis=1).max()
            distances = np.linalg.norm(sites - middle, axis=1)
            in_reach = np.flatnonzero(distances <= distances.min() + 2 * radius + 1)
            found[half] = in_reach[nearest(points[half], sites[in_reach])]
        return found

    origin = sites[0]  # small coordinates keep float32 exact
    queries = torch.tensor(points - origin, dtype=torch.float32)
    targets = torch.tensor(sites - origin, dtype=torch.float32)
    half_squares = targets.square().sum(1) / 2
    chunk_size = max(2**18 // len(sites), 1)  # bounds the table of distances
    indices = []
    for chunk in queries.split(chunk_size):
        table = torch.addmm(half_squares, chunk, targets.T, alpha=-1)  # |q - t|² / 2, less a constant for each q
        indices.append(table.numpy().argmin(1))
    return np.concatenate(indices)


def indices_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    order = values.argsort(kind="stable")
    kinds, starts = np.unique(values[order], return_index=True)
    return dict(zip(kinds.tolist(), np.split(order, starts[1:])))


def share_out(
    blobs: np.ndarray, pixels: np.ndarray, aims: np.ndarray, sites: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """An instance for each of pixels [N, 2]: the owner of the site, in its own blob, that is nearest to its aim."""
    pixel_blobs = blobs[*pixels.T]
    instances = owners.max(initial=0) + pixel_blobs  # a blob without a site is one instance
    sites_in = indices_by_value(blobs[*sites.T])
    for blob, members in indices_by_value(pixel_blobs).items():
        if blob in sites_in:
            candidates = owners[sites_in[blob]]
            is_contested = candidates.min() < candidates.max()
            instances[members] = candidates[nearest(aims[members], sites[sites_in[blob]]) if is_contested else 0]
    return instances


def find_cores(blobs: np.ndarray, interior: np.ndarray, min_core: float) -> np.ndarray:
    """Number the connected parts of each blob's interior that have `min_core` pixels. 0 elsewhere."""
    inner = np.where(interior, blobs, 0)
    parts = components(inner)
    is_large = np.bincount(parts.ravel()) >= min_core
    return np.where(is_large[parts] & (inner > 0), parts + 1, 0)


def find_rims(cores: np.ndarray) -> np.ndarray:
    """True on the pixels of a core that have one of their four neighbours outside it."""
    padded = np.pad(cores, 1)
    enclosed = np.ones(cores.shape, bool)
    for neighbour in (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]):
        enclosed &= neighbour == cores
    return (cores > 0) & ~enclosed


def fuse(classes: np.ndarray, interior: np.ndarray, is_thing: np.ndarray, min_core: float) -> np.ndarray:
    """Instance numbers [H, W], 0 on stuff. Each blob of a thing class is shared out among its interior cores."""
    on_thing = is_thing[classes]
    blobs = np.where(on_thing, components(classes) + 1, 0)
    cores = find_cores(blobs, interior, min_core)

    # The pixels in no core join the nearest core of their blob, whose nearest pixel is always on its rim.
    rim = np.argwhere(find_rims(cores))  # [N, 2]: (y, x)
    loose = np.argwhere(on_thing & (cores == 0))
    cores[*loose.T] = share_out(blobs, loose, loose, rim, owners=cores[*rim.T])
    return cores


MIN_PEAK = 0.1  # of the heat map, for a centre
PEAK_WINDOW = 7  # pixels: a centre is the highest point of a square with this side


def find_peaks(centre: Tensor, limit: int | None = None, window: int = PEAK_WINDOW) -> np.ndarray:
    """The (y, x) of the `limit` highest peaks of a heat map [1, H, W], highest first."""
    reach = window // 2
    highest = F.max_pool2d(centre, (2 * reach + 1, 1), stride=1, padding=(reach, 0))  # two thin windows are faster
    highest = F.max_pool2d(highest, (1, 2 * reach + 1), stride=1, padding=(0, reach))
    is_peak = (centre > MIN_PEAK) & (centre == highest)
    order = centre[is_peak].argsort(descending=True, stable=True)
    return is_peak[0].nonzero()[order[:limit]].cpu().numpy()


def group(classes: np.ndarray, centre: Tensor, offset: Tensor, is_thing: np.ndarray, limit: int) -> np.ndarray:
    """Instance numbers, 0 on stuff: each thing pixel joins the peak of centre [1, H, W] nearest to where it points."""
    peaks = find_peaks(centre, limit)
    pixels = np.argwhere(is_thing[classes])  # [N, 2]: (y, x)
    instances = np.zeros(classes.shape, np.int32)
    if len(peaks) and len(pixels):
        ways = offset.cpu().numpy()[:, *pixels.T].T  # [N, 2]
        instances[*pixels.T] = 1 + nearest(pixels + ways, peaks)
    return instances


def group_in_blobs(on_thing: np.ndarray, centre: Tensor, offset: Tensor, window: int) -> np.ndarray:
    """As `group`, for any number of small objects: a pixel can join only a peak in its own connected blob."""
    blobs = np.where(on_thing, components(on_thing) + 1, 0)
    peaks = find_peaks(centre, window=window)
    pixels = np.argwhere(on_thing)
    aims = pixels + offset.cpu().numpy()[:, *pixels.T].T
    blobs[*pixels.T] = share_out(blobs, pixels, aims, peaks, owners=np.arange(1, len(peaks) + 1))
    return blobs


def majority_classes(classes: np.ndarray, instances: np.ndarray, count: int) -> np.ndarray:
    """The map of `count` classes, with each instance in the class that most of its pixels have."""
    inside = instances > 0
    votes = np.zeros((instances.max() + 1, count), int)
    np.add.at(votes, (instances[inside], classes[inside]), 1)
    voted = classes.copy()
    voted[inside] = votes.argmax(1)[instances[inside]]
    return voted


# ---- Shape. A model maps an image to a curve: a polynomial in arc length s, in metres in the robot's base frame


def curve_basis(s: Tensor, degree: int) -> Tensor:
    """Legendre polynomials of 2s - 1, in a last dimension. They span the powers of s but are well conditioned."""
    x = 2 * s - 1
    terms = [torch.ones_like(s), 2 * s - 1]
    for n in range(1, degree):  # Bonnet's recursion
        terms.append(((2 * n + 1) * x * terms[n] - n * terms[n - 1]) / (n + 1))
    return torch.stack(terms, -1)


def fit_curve(points: Tensor, s: Tensor, weight: Tensor, degree: int, ridge: float = 1e-8) -> Tensor:
    """Weighted least squares in float64: points [B, N, 3] at s [B, N] to coefficients [B, degree + 1, 3]."""
    basis = curve_basis(s.double(), degree)  # [B, N, degree + 1]
    weight = weight.double() + 1e-12  # all weights may be zero
    weight = weight / weight.sum(1, keepdim=True)  # so that the ridge means the same for any N
    weighted = (basis * weight[..., None]).mT  # [B, degree + 1, N]
    identity = torch.eye(degree + 1, dtype=basis.dtype, device=basis.device)
    gram = weighted @ basis + ridge * identity
    coefficients, _ = torch.linalg.solve_ex(gram, weighted @ points.double())  # solve() would wait for the device
    return coefficients


def with_coordinates(image: Tensor) -> Tensor:
    """[B, 3, H, W] to [B, 5, H, W]: u to the right and v up, in -1..1, before the colours."""
    batch, _, height, width = image.shape
    u = torch.linspace(-1, 1, width, device=image.device)
    v = -torch.linspace(-1, 1, height, device=image.device)
    planes = torch.stack(torch.meshgrid(u, v, indexing="xy"))  # [2, H, W]
    stacked = torch.cat([planes.expand(batch, -1, -1, -1), image], 1)
    return stacked.contiguous(memory_format=torch.channels_last)


class CurveRegressor(nn.Module):
    """An image [B, 3, size, size] to the polynomial's coefficients [B, degree + 1, 3], and no votes.

    Strided convolutions shrink the image 32 times, and an MLP reads the whole of the last map.
    """

    LAYERS = ((1, 2), (2, 2), (4, 2), (4, 1), (6, 2), (6, 1), (8, 2))  # channels in units of width, and stride

    def __init__(self, width: int, degree: int, size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        channels = 5  # u, v and the colours
        for times, stride in self.LAYERS:
            self.encoder.append(nn.Conv2d(channels, times * width, 3, stride, padding=1, bias=False))
            self.encoder.append(nn.BatchNorm2d(times * width))
            self.encoder.append(nn.SiLU())
            channels = times * width
            size = math.ceil(size / stride)
        self.head = nn.Sequential(
            nn.Linear(channels * size * size, 16 * width),
            nn.SiLU(),
            zeroed(nn.Linear(16 * width, 3 * (degree + 1))),  # starts at the mean curve
        )

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = self.encoder(with_coordinates(image)).flatten(1)
        outputs = full_precision(self.head)(features)  # bf16 would round off 0.2 mm
        outputs = outputs.view(len(image), -1, 3).double()  # [B, degree + 1, 3]
        order = torch.arange(outputs.shape[1], device=image.device)[:, None]
        return outputs / 2**order / 4, []  # a smooth curve's terms shrink with their order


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

    def __init__(self, widths: list[int], levels: int, outputs: int) -> None:
        super().__init__()
        coarse_first = widths[::-1]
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


class CurveVoter(nn.Module):
    """MoSSNet: every pixel votes for a 3D point at an arc length, with a weight, and a curve is fitted to the votes.

    An image [B, 3, H, W] to coefficients [B, degree + 1, 3] and the votes: their weights and arc lengths, each
    [B, 1, h, w], and their distances from the fitted curve [B, h * w].
    The published network has width 64, three decoders, no patches and a vote at every pixel.
    """

    def __init__(self, width: int, degree: int, decoders: int, patch: int, vote_stride: int) -> None:
        super().__init__()
        self.degree = degree
        self.entry = nn.Sequential(
            nn.Conv2d(5, width, patch, stride=patch),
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
        widths = [width, 2 * width, 4 * width, 4 * width, 4 * width]  # at 1, 2, 4, 8 and 16 patches a cell
        self.blocks = nn.ModuleList(LeakyBlock(inputs, outputs) for inputs, outputs in itertools.pairwise(widths))
        levels = int(math.log2(16 / vote_stride))
        channels = [5] if decoders == 1 else [3, 1, 1]  # point, arc length and weight
        self.decoders = nn.ModuleList(VoteDecoder(widths, levels, outputs) for outputs in channels)

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = [self.stem(self.entry(with_coordinates(image)))]
        for block in self.blocks:
            maps.append(block(F.max_pool2d(maps[-1], 2)))
        votes = torch.cat([decoder(maps) for decoder in self.decoders], 1)  # [B, 5, h, w]
        points, s, weight = votes.split([3, 1, 1], 1)
        s = (4 * s).sigmoid()  # votes that start spread along the curve make a sound fit
        weight = weight.sigmoid()
        points = points.flatten(2).mT / 8  # [B, h * w, 3], in robot lengths
        coefficients = fit_curve(points, s.flatten(1), weight.flatten(1), self.degree, ridge=1e-6)
        fitted = curve_basis(s.flatten(1).double(), self.degree) @ coefficients
        strays = (fitted - points).norm(dim=2)
        return coefficients, [weight, s, strays]


class ShapeModel(nn.Module):
    """An image [B, 3, H, W] to a curve [B, 51, 3] in metres, and the network's votes.

    `net` is any module that maps the image to coefficients [B, terms, 3], alone or with a list of votes. They are
    those of `curve_basis`, for the curve's offset from the mean curve, in robot lengths.
    """

    def __init__(self, net: nn.Module, mean_curve: list) -> None:
        super().__init__()
        self.net = net
        self.length = data.curve_length(mean_curve)  # metres
        self.mean_curve = nn.Buffer(torch.tensor(mean_curve, dtype=torch.float64), persistent=False)  # [51, 3]

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        output = self.net(image)
        coefficients, votes = output if isinstance(output, tuple) else (output, [])
        s = torch.linspace(0, 1, data.CURVE_POINTS, dtype=torch.float64, device=image.device)
        basis = curve_basis(s, degree=coefficients.shape[1] - 1)  # [51, terms]
        offset = self.length * basis @ coefficients.double()
        return self.mean_curve + offset, votes
