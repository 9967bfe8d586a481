"""SPINO's second-stage network (Kaeppeler et al., 2024).

A decoder reads the adapter's four maps, the finest first, or DINOv2's one. It has its published size at a width of 16.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolbox.backbones.adapter import ViTAdapter, conv_norm_relu
from toolbox.backbones.dino import Dino
from toolbox.tensors import imagenet_normalize, resize_maps


def _conv_elu(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ELU(inplace=True))


def _separable(inputs: int, outputs: int) -> nn.Sequential:
    return conv_norm_relu(inputs, inputs, 5, groups=inputs) + conv_norm_relu(inputs, outputs, 1)


class SemanticDecoder(nn.Module):
    """Class logits at 16 times the size of the coarsest map. Stage 4 is the first, and stage 0 the last."""

    def __init__(self, features: int, classes: int, width: int, skips: bool) -> None:
        super().__init__()
        widths = [width * 2**stage for stage in range(5)]
        self.upconvs_0 = nn.ModuleList()
        self.upconvs_1 = nn.ModuleList()
        for stage, (own, below) in enumerate(zip(widths, [*widths[1:], features])):
            self.upconvs_0.append(_conv_elu(below, own))
            self.upconvs_1.append(_conv_elu(own + (features if skips and stage else 0), own))
        self.semconv_guda = nn.Conv2d(sum(widths[:4]), classes, 3, padding=1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = maps[-1]
        outputs = []
        for stage in reversed(range(5)):
            x = self.upconvs_0[stage](x)
            if stage < 4:
                x = F.interpolate(x, scale_factor=2)
            if len(maps) > 1 and stage:
                x = torch.cat([x, maps[stage - 1]], 1)
            x = self.upconvs_1[stage](x)
            outputs.append(x)
        return self.semconv_guda(torch.cat([resize_maps(output, x.shape[2:]) for output in outputs[1:]], 1))


class InstanceDecoder(nn.Module):
    """Panoptic-DeepLab's: the heat map of centres, and the offsets (dy, dx) to them in the image's pixels."""

    def __init__(self, features: int, width: int, skips: bool) -> None:
        super().__init__()
        widths = (20 * width, 20 * width, 8 * width, 8 * width)
        self.decoder = nn.ModuleDict({"conv": nn.Sequential(nn.Conv2d(features, widths[0], 1, bias=False))})
        for stage, skip in enumerate((4 * width, 2 * width, width)):
            if skips:
                self.decoder[f"project_{stage}"] = conv_norm_relu(features, skip, 1)
            self.decoder[f"fuse_{stage}"] = _separable(widths[stage] + (skip if skips else 0), widths[stage + 1])
        self.center_head = self.head(width, outputs=1)
        self.offset_head = self.head(width, outputs=2)

    @staticmethod
    def head(width: int, outputs: int) -> nn.Sequential:
        layers = nn.Sequential()
        layers.add_module("first_up", nn.UpsamplingBilinear2d(scale_factor=2))  # with corners aligned
        layers.add_module("depth_conv", _separable(8 * width, 2 * width))
        layers.add_module("second_up", nn.UpsamplingBilinear2d(scale_factor=2))
        layers.add_module("conv", nn.Conv2d(2 * width, outputs, 1))
        return layers

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x = self.decoder["conv"](maps[-1])
        for stage in range(3):
            if len(maps) > 1 or stage:
                x = F.interpolate(x, scale_factor=2, mode="bilinear")
            if len(maps) > 1:
                x = torch.cat([x, self.decoder[f"project_{stage}"](maps[2 - stage])], 1)
            x = self.decoder[f"fuse_{stage}"](x)
        return [self.center_head(x), self.offset_head(x)]


class SpinoNet(nn.Module):
    """Images [B, 3, H, W] to class logits, centres, and offsets in units of `sigma` pixels, all at the images' size."""

    class_layer = "semantic_head.semconv_guda"

    def __init__(self, backbone: Dino, classes: int, adapter: bool, width: int = 16, sigma: float = 1) -> None:
        super().__init__()
        self.backbone = backbone
        self.sigma = sigma
        self.adapter = ViTAdapter(backbone.width) if adapter else None
        self.semantic_head = SemanticDecoder(backbone.width, classes, width, skips=adapter)
        self.instance_head = InstanceDecoder(backbone.width, width, skips=adapter)

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.adapter(self.backbone, imagenet_normalize(image)) if self.adapter else [self.backbone(image)]
        centre, offset = self.instance_head(maps)
        outputs = [self.semantic_head(maps), centre, offset.float() / self.sigma]
        return [resize_maps(output.float(), image.shape[2:]) for output in outputs]
