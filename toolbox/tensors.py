"""Conversions, resampling and small layers. An image is float RGB [B, 3, H, W] in 0..1."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

T = TypeVar("T")

AnyModule = TypeVar("AnyModule", bound=nn.Module)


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


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """[height, width, 2]: each pixel's (x, y)."""
    xs = torch.arange(width, device=like.device, dtype=like.dtype)
    ys = torch.arange(height, device=like.device, dtype=like.dtype)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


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
            x = torch.cat([x, resize_maps(context, x.shape[2:])], 1)
        x = self.bottom(x)
        for level in reversed(range(len(self.up))):
            x = self.narrow[level](double(x, skips[level]))
            x = self.up[level](torch.cat([x, skips[level]], 1))
        return self.last(x)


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
            raise NotImplementedError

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
