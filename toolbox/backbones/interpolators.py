"""Other people's frame interpolators, as SAVFI uses them: VoxelFlow, RRIN, Super SloMo, SepConv and CAIN.

Each maps frames [B, 2 or 4, 3, H, W] and a time t [B, 1, 1, 1] to the frame [B, 3, H, W] between the middle two, a
and b. Each has its published size at a width of 32. Layers have the names that the authors' weight files give them,
but for those of CAIN and inside RRIN's U-Nets. UNADAPTED marks the names of what SAVFI's inner loop leaves alone.
"""

import functools
import itertools
import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolbox.tensors import Residual, UNet, constant, full_precision, halve, mlp, pixel_grid, sample, zeroed

SLOMO_MEAN = (0.429, 0.431, 0.397)  # the colour that Super SloMo subtracts from its frames


def flows_to_t(both: Tensor, t: Tensor) -> Tensor:
    """From the flows (a to b, b to a) to the flows (t to a, t to b), as Super SloMo approximates them."""
    forward, backward = both.chunk(2, 1)
    to_a = t * t * backward - t * (1 - t) * forward
    to_b = (1 - t) ** 2 * forward - t * (1 - t) * backward
    return torch.cat([to_a, to_b], 1)


def blend_visible(warped: list[Tensor], first: Tensor, second: Tensor, t: Tensor) -> Tensor:
    """The two warped frames, weighted by nearness in time and by how visible a pixel is in the first and second."""
    total = (1 - t) * first * warped[0] + t * second * warped[1]
    weight = (1 - t) * first + t * second
    return total / (weight + 1e-8)


class PairNet(nn.Module):
    """A backbone that reads only the middle two frames. Each has its own `synthesize`."""

    def forward(self, frames: Tensor, t: Tensor) -> Tensor:
        middle = frames.shape[1] // 2
        return self.synthesize(frames[:, middle - 1], frames[:, middle], t)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def read(net: nn.Module, *inputs: Tensor) -> Tensor:
        """A network's output for the stacked inputs, in their precision: half precision is too coarse for a flow."""
        return net(torch.cat(inputs, 1)).to(inputs[0].dtype)


def _conv(inputs: int, outputs: int, kernel: int = 3, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias)


def _start_xavier(net: nn.Module) -> None:
    for tensor in net.parameters():
        if tensor.ndim > 1:
            nn.init.xavier_uniform_(tensor)
        else:
            nn.init.zeros_(tensor)


def _pad_centred(x: Tensor, multiple: int) -> tuple[Tensor, tuple]:
    """x reflected outwards to a multiple, and the index that crops it back. F.pad would refuse a small frame."""
    crop = []
    for axis in (2, 3):
        side = x.shape[axis]
        extra = -side % multiple
        before = extra // 2
        period = max(2 * (side - 1), 1)  # there and back again
        places = (torch.arange(side + extra, device=x.device) - before) % period
        x = x.index_select(axis, torch.minimum(places, period - places))
        crop.append(slice(before, before + side))
    return x, (..., *crop)


def _warp_pair(a: Tensor, b: Tensor, flows: Tensor) -> list[Tensor]:
    """The warp that RRIN's and Super SloMo's weights were trained with: half a pixel off, and zero outside."""
    grid = pixel_grid(a.shape[2], a.shape[3], a) - 0.5
    into_a, into_b = flows.permute(0, 2, 3, 1).chunk(2, 3)
    return [sample(a, grid + into_a, "zeros"), sample(b, grid + into_b, "zeros")]


class _FrozenNorm(nn.Module):
    """BatchNorm whose statistics never change. It is no BatchNorm2d, which SyncBatchNorm would replace."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.running_mean = nn.Buffer(torch.zeros(width))
        self.running_var = nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class PublishedVoxelFlow(PairNet):
    """Liu et al., 2017. One U-Net gives a straight path through each pixel, and a mask."""

    UNADAPTED = ("_bn.",)
    LAYERS = {  # inputs and outputs in widths, and the kernel
        "conv2": (2, 4, 5),
        "conv3": (4, 8, 3),
        "bottleneck": (8, 8, 3),
        "deconv1": (8 + 8, 8, 3),
        "deconv2": (8 + 4, 4, 5),
        "deconv3": (4 + 2, 2, 5),
    }

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = _conv(6, 2 * width, 5, bias=False)
        self.conv1_bn = _FrozenNorm(2 * width)
        for name, (inputs, outputs, kernel) in self.LAYERS.items():
            self.add_module(name, _conv(inputs * width, outputs * width, kernel, bias=False))
            self.add_module(f"{name}_bn", _FrozenNorm(outputs * width))
        self.conv4 = _conv(2 * width, 3, 5)
        for name, tensor in self.named_parameters():
            if "_bn." not in name:
                nn.init.normal_(tensor, std=0.01 if name.endswith("weight") else 0)

    def layer(self, name: str, x: Tensor) -> Tensor:
        return F.relu(getattr(self, f"{name}_bn")(getattr(self, name)(x)))

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        pair, crop = _pad_centred(torch.cat([a, b], 1), 64)
        x = (2 * pair - 1).contiguous(memory_format=torch.channels_last)
        skips = []
        for name in ("conv1", "conv2", "conv3"):
            skips.append(self.layer(name, x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.layer("bottleneck", x)
        for name in ("deconv1", "deconv2", "deconv3"):
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = self.layer(name, torch.cat([x, skips.pop()], 1))
        path, mask = self.conv4(x).to(a.dtype).tanh().split(2, 1)

        height, width = pair.shape[2:]
        path = path.permute(0, 2, 3, 1) * constant([width - 1, height - 1], a) / 2  # from a grid of -1..1 to pixels
        grid = pixel_grid(height, width, a)
        warped = [sample(pair[:, :3], grid - t * path), sample(pair[:, 3:], grid + (1 - t) * path)]
        return blend_visible(warped, 1 + mask, 1 - mask, t)[crop]


class PublishedRRIN(PairNet):
    """Li et al., 2020. Four U-Nets in a row: flows, their correction, masks, and a residual."""

    UNADAPTED = ("Mask.",)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.Flow_L = UNet(6, 4, depth=5, width=width)
        self.refine_flow = UNet(10, 4, depth=4, width=width)
        self.Mask = UNet(16, 2, depth=4, width=width)
        self.final = UNet(9, 3, depth=4, width=width)
        _start_xavier(self)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        pair, crop = _pad_centred(torch.cat([a, b], 1), 128)
        a, b = pair.chunk(2, 1)
        flows = flows_to_t(self.read(self.Flow_L, pair), t)
        flows = flows + self.read(self.refine_flow, flows, pair)
        warped = _warp_pair(a, b, flows)
        first, second = self.read(self.Mask, flows, pair, *warped).sigmoid().chunk(2, 1)
        blend = blend_visible(warped, first, second, t)
        return (blend + self.read(self.final, pair, blend)).clamp(0, 1)[crop]


class _SloMoLevel(nn.Module):
    """Two convolutions. On the way down they follow a pooling; on the way up, a skip joins between them."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, skip: int = 0) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, kernel)
        self.conv2 = _conv(outputs + skip, outputs, kernel)

    def forward(self, x: Tensor, *skip: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2, mode="bilinear") if skip else halve(x)
        x = F.leaky_relu(self.conv1(x), 0.1)
        return F.leaky_relu(self.conv2(torch.cat([x, *skip], 1)), 0.1)


class _SloMoUNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, width, 7)
        self.conv2 = _conv(width, width, 7)
        widths = [width * factor for factor in (1, 2, 4, 8, 16, 16)]
        for n, (above, below) in enumerate(itertools.pairwise(widths), 1):
            self.add_module(f"down{n}", _SloMoLevel(above, below, kernel=5 if n == 1 else 3))
            self.add_module(f"up{6 - n}", _SloMoLevel(below, above, skip=above))
        self.conv3 = _conv(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.leaky_relu(self.conv1(x.contiguous(memory_format=torch.channels_last)), 0.1)
        x = F.leaky_relu(self.conv2(x), 0.1)
        skips = []
        for n in range(1, 6):
            skips.append(x)
            x = getattr(self, f"down{n}")(x)
        for n in range(1, 6):
            x = getattr(self, f"up{n}")(x, skips.pop())
        return F.leaky_relu(self.conv3(x), 0.1)


class SloMoParts(NamedTuple):
    """What Super SloMo's loss reads."""

    frame: Tensor
    flows: Tensor  # [B, 4, H, W]: a to b, and b to a
    warped: list[Tensor]  # a and b, taken to time t by the flows before their correction
    misses: list[Tensor]  # a taken to b, less b; b taken to a, less a


class PublishedSuperSloMo(PairNet):
    """Jiang et al., 2018. One U-Net gives both flows; a second fits them to t and gives a mask."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flowComp = _SloMoUNet(6, 4, width)
        self.arbTimeFlowIntrp = _SloMoUNet(20, 5, width)
        _start_xavier(self)

    def forward(self, frames: Tensor, t: Tensor, parts: bool = False) -> Tensor | SloMoParts:  # type: ignore[override]
        middle = frames.shape[1] // 2
        mean = constant(SLOMO_MEAN, frames).view(3, 1, 1)
        pair, crop = _pad_centred((frames[:, middle - 1 : middle + 1] - mean).flatten(1, 2), 64)
        a, b = pair.chunk(2, 1)
        both = self.read(self.flowComp, pair)
        flows = flows_to_t(both, t)
        rough = _warp_pair(a, b, flows)
        inputs = [pair, both, flows[:, 2:], flows[:, :2], rough[1], rough[0]]  # here b comes before a
        change, mask = self.read(self.arbTimeFlowIntrp, *inputs).split(4, 1)
        warped = _warp_pair(a, b, flows + change)
        frame = blend_visible(warped, mask.sigmoid(), (-mask).sigmoid(), t)[crop] + mean
        if not parts:
            return frame
        at_a, at_b = _warp_pair(b, a, both)
        misses = [(at_b - b)[crop], (at_a - a)[crop]]
        return SloMoParts(frame, both[crop], [picture[crop] + mean for picture in rough], misses)


def _relu_convs(*widths: int) -> list[nn.Module]:
    return [layer for inputs, outputs in itertools.pairwise(widths) for layer in (_conv(inputs, outputs), nn.ReLU())]


@full_precision
def filter_separably(frame: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Each pixel of the frame by its own two kernels, [B, taps, H, W] each.

    A row's horizontal kernels, each shifted to its column, form a band matrix. Its zeros are few in a narrow strip.
    """
    taps = vertical.shape[1]
    padded = F.pad(frame, (taps // 2,) * 4, mode="replicate")
    windows = padded.unfold(2, taps, 1).permute(0, 2, 3, 1, 4)  # [B, H, W + taps - 1, 3, taps]: what is above and below
    strips = []
    left = 0
    for down, across in zip(vertical.movedim(1, 3).split(64, 2), horizontal.movedim(1, 3).split(64, 2)):
        columns = across.shape[2]
        band = F.pad(across, (0, columns)).flatten(2)[..., :-columns]
        band = band.unflatten(2, (columns, -1))  # rows that are one shorter: each starts a place further right
        rows = band @ windows[:, :, left : left + columns + taps - 1].flatten(3)  # [B, H, columns, 3 * taps]
        strips.append((rows.unflatten(3, (3, taps)) * down[:, :, :, None]).sum(4))
        left += columns
    return torch.cat(strips, 2).movedim(3, 1)


class PublishedSepConv(PairNet):
    """Niklaus et al., 2017. The middle frame, whatever t: each pixel filters a and b with kernels of its own."""

    UNADAPTED = ("Upsample", "Vertical", "Horizontal")

    def __init__(self, width: int, taps: int = 51) -> None:
        super().__init__()
        self.radius = taps // 2
        taps = 2 * self.radius + 1
        up = functools.partial(nn.UpsamplingBilinear2d, scale_factor=2)  # with corners aligned
        widths = [6, *(width * factor for factor in (1, 2, 4, 8, 16)), 16 * width]
        for n in range(1, 6):
            above, own, below = widths[n - 1 : n + 2]
            self.add_module(f"moduleConv{n}", nn.Sequential(*_relu_convs(above, own, own, own)))
            if n > 1:
                self.add_module(f"moduleDeconv{n}", nn.Sequential(*_relu_convs(below, own, own, own)))
                self.add_module(f"moduleUpsample{n}", nn.Sequential(up(), *_relu_convs(own, own)))
        for name in ("Vertical1", "Horizontal1", "Vertical2", "Horizontal2"):
            layers = _relu_convs(2 * width, 2 * width, 2 * width, taps)
            self.add_module(f"module{name}", nn.Sequential(*layers, up(), _conv(taps, taps)))
        _start_xavier(self)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        margin = self.radius
        right = margin + -(width + 2 * margin) % 128
        bottom = margin + -(height + 2 * margin) % 128
        x = F.pad(torch.cat([a, b], 1), (margin, right, margin, bottom), mode="replicate")
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for n in range(1, 6):
            skips.append(getattr(self, f"moduleConv{n}")(x))
            x = halve(skips[-1])
        for n in range(5, 1, -1):  # it ends at half size
            x = getattr(self, f"moduleDeconv{n}")(x)
            x = getattr(self, f"moduleUpsample{n}")(x) + skips.pop()

        crop = (..., slice(margin, margin + height), slice(margin, margin + width))
        filtered = []
        for n, frame in ((1, a), (2, b)):
            vertical = getattr(self, f"moduleVertical{n}")(x)[crop]
            horizontal = getattr(self, f"moduleHorizontal{n}")(x)[crop]
            filtered.append(filter_separably(frame, vertical, horizontal))
        return filtered[0] + filtered[1]  # the kernels are not normalised: they learn to sum to a half


class _ChannelGate(nn.Sequential):
    """Scales each channel by what its layers make of all the channels' means."""

    def forward(self, x: Tensor) -> Tensor:
        gates = super().forward(x.mean((2, 3))).sigmoid()  # [B, C]
        return x * gates[..., None, None]


class PublishedCAIN(PairNet):
    """Choi et al., 2020. The middle frame, whatever t. No motion model: channel attention on 8x8 blocks of pixels."""

    def __init__(self, width: int, padding: Literal["reflect", "zeros"] = "reflect") -> None:
        super().__init__()
        channels = 6 * width
        conv = functools.partial(nn.Conv2d, channels, channels, 3, padding=1, padding_mode=padding)
        body = Residual()
        for _ in range(5):
            group = Residual()
            for _ in range(12):
                block = Residual(conv(), nn.LeakyReLU(0.2), conv())
                block.append(_ChannelGate(mlp(channels, math.ceil(channels / 16), channels)))
                group.append(block)
            group.append(conv())
            body.append(group)
        first = _conv(2 * 3 * 8 * 8, channels)
        last = zeroed(_conv(channels, 3 * 8 * 8))
        self.net = nn.Sequential(first, body, last)

    def synthesize(self, a: Tensor, b: Tensor, t: Tensor) -> Tensor:
        height, width = a.shape[2:]
        pair = torch.cat([a, b], 1)
        means = pair.mean((2, 3), keepdim=True)
        extra_rows = -height % 128
        extra_columns = -width % 128
        top = extra_rows // 2
        left = extra_columns // 2
        mode = "reflect" if min(height, width) > 64 else "replicate"  # a reflection must be smaller than the frame
        pair = F.pad(pair - means, (left, extra_columns - left, top, extra_rows - top), mode=mode)
        frame = F.pixel_shuffle(self.net(F.pixel_unshuffle(pair, 8)), 8)
        return frame[..., top : top + height, left : left + width] + (means[:, :3] + means[:, 3:]) / 2
