"""Our networks in PyTorch. The papers' modules are named as in Flax, so they take our weights."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class ConvNormRelu(nn.Module):
    def __init__(self, inputs: int, width: int, rank: int = 3) -> None:
        super().__init__()
        conv, norm = (nn.Conv3d, nn.BatchNorm3d) if rank == 3 else (nn.Conv2d, nn.BatchNorm2d)
        self.kernel, self.Norm_0 = conv(inputs, width, 3, padding=1, bias=False), norm(width)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = self.Norm_0(self.kernel(x))
        return functional.relu(x if shortcut is None else x + shortcut, inplace=True)


class Chain(nn.Sequential):
    def __init__(self, **modules: nn.Module) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


class Residual(Chain):
    def __init__(self, width: int) -> None:
        super().__init__(**{f"Unit_{i}": ConvNormRelu(width, width) for i in range(3)})

    def forward(self, x: Tensor) -> Tensor:
        return self.Unit_2(self.Unit_1(self.Unit_0(x)), x)


def build_stage(inputs: int, width: int, *, last: bool = False) -> Chain:
    closing = {} if last else {"Unit_1": ConvNormRelu(width, width)}
    return Chain(Unit_0=ConvNormRelu(inputs, width), Residual_0=Residual(width), **closing)


class OMNet(nn.Module):
    layout = torch.channels_last_3d

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.backbone = nn.ModuleDict()
        for depth in range(4):
            wide = width << depth
            self.backbone[f"encoder{depth}"] = build_stage(wide // 2 if depth else 4, wide)
            if depth < 3:
                up = nn.ConvTranspose3d(2 * wide, wide, 2, 2, bias=False)
                self.backbone[f"decoder{depth}_up"] = Chain(kernel=up)
                self.backbone[f"decoder{depth}_norm"] = nn.BatchNorm3d(wide)
                self.backbone[f"decoder{depth}"] = build_stage(wide, wide, last=depth == 0)
        self.coarse_head, self.refined_head, self.enhancing_head = (
            Chain(Unit_0=ConvNormRelu(width, width), Pointwise_0=nn.Conv3d(width, classes, 1))
            for classes in (5, 5, 2)
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        skips = []
        for depth in range(4):
            x = self.backbone[f"encoder{depth}"](functional.max_pool3d(x, 2) if depth else x)
            skips.append(x)
        x = functional.dropout(x, 0.5, self.training)
        for depth in (2, 1, 0):
            up = self.backbone[f"decoder{depth}_norm"](self.backbone[f"decoder{depth}_up"](x))
            x = self.backbone[f"decoder{depth}"](functional.relu(up) + skips[depth])
        # In training, each head sees its own task's patches and those of the tasks before it.
        heads = {
            "coarse": self.coarse_head,
            "refined": self.refined_head,
            "enhancing": self.enhancing_head,
        }
        return {
            name: head(x[: len(x) * thirds // 3] if self.training else x)
            for thirds, (name, head) in enumerate(heads.items(), start=1)
        }


class FenMsffn(nn.Module):
    layout = torch.channels_last

    def __init__(self, width: int = 16) -> None:
        super().__init__()

        def units(inputs: int, width: int, count: int) -> Chain:
            return Chain(
                **{
                    f"Unit_{i}": ConvNormRelu(width if i else inputs, width, 2)
                    for i in range(count)
                }
            )

        deeper = {f"stage{d}": units(width << d - 1, width << d, 2) for d in range(1, 5)}
        self.fen = Chain(stage0=units(4, width, 4), **deeper)
        first = ConvNormRelu(34 * width, 64, 2)
        self.msffn = Chain(
            kernel=first.kernel, Norm_0=first.Norm_0, relu=nn.ReLU(True), Units_0=units(64, 64, 2)
        )
        self.main_head = nn.Conv2d(64, 4, 1)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        first, *deeper = self.fen
        taps = [x := unit(x) for unit in first]
        for stage in deeper:
            x = stage(functional.dropout(functional.max_pool2d(x, 2), 0.1, self.training))
            taps.append(functional.interpolate(x, taps[0].shape[2:], mode="bilinear"))
        x = functional.dropout(self.msffn(torch.cat(taps, 1)), 0.1, self.training)
        return {"main": self.main_head(x)}


class NNUNet(nn.Module):
    """nnU-Net's `3d_fullres` network for BraTS. In training it also returns coarser logits."""

    layout = torch.channels_last_3d

    def __init__(self, width: int = 32, levels: int = 6, max_width: int = 320) -> None:
        super().__init__()

        def build_level(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            convolutions = (
                nn.Conv3d(inputs, outputs, 3, stride, 1),
                nn.Conv3d(outputs, outputs, 3, 1, 1),
            )
            return nn.Sequential(
                *(
                    layer
                    for conv in convolutions
                    for layer in (
                        conv,
                        nn.InstanceNorm3d(outputs, affine=True),
                        nn.LeakyReLU(inplace=True),
                    )
                )
            )

        widths = [min(width << depth, max_width) for depth in range(levels)]
        pairs = list(itertools.pairwise(widths))
        self.encoder = nn.ModuleList([build_level(4, width), *(build_level(*p, 2) for p in pairs)])
        self.upsampling = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs)
        self.decoder = nn.ModuleList(build_level(2 * n, n) for n in widths[:-1])
        self.heads = nn.ModuleList(nn.Conv3d(n, 3, 1) for n in widths[:-2] or widths[:1])

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        skips, logits = [x := level(x) for level in self.encoder], {}
        for depth in reversed(range(len(self.decoder))):
            x = self.decoder[depth](torch.cat([self.upsampling[depth](x), skips[depth]], 1))
            if depth < (len(self.heads) if self.training else 1):
                logits[f"side{depth}" if depth else "main"] = self.heads[depth](x)
        return logits


def load_weights(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Copies in a checkpoint's `params` and `batch_stats`."""
    names = {"scale": "weight", "mean": "running_mean", "variance": "running_var", "bias": "bias"}
    state = {k: v for k, v in model.state_dict().items() if k.endswith("num_batches_tracked")}
    for key, array in arrays.items():
        path, _, leaf = key.partition(".")[2].rpartition(".")
        value = torch.tensor(array)
        if leaf != "kernel":
            state[f"{path}.{names[leaf]}"] = value
        elif value.ndim == 2:
            state[f"{path}.weight"] = value.T.reshape(model.get_submodule(path).weight.shape)
        else:
            value = (
                value.movedim(-1, 1) if path.endswith("_up") else value.movedim((-1, -2), (0, 1))
            )
            state[f"{path}.kernel.weight"] = value
    model.load_state_dict(state)
