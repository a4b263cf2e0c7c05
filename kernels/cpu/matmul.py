"""Matrix products whose rows do not depend on the batch.

A BLAS library picks its kernel, and so its order of summation, by the shape of the call. The
result here is defined as that of a call with exactly 16 rows. A taller call is faster, and is used
once it has been seen to give the same bits for that weight shape on this machine.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.errors import EngineStateError
from rollout.kernels.cpu.activation import gated
from rollout.kernels.fp8 import Fp8Weight, Matrix, dequantise, quantise_rows

_TILE = 16
_HEIGHTS = (256, 128, 64, 48, 32, _TILE)


class Matmul:
    def __init__(self) -> None:
        self._verified: dict[tuple[object, ...], bool] = {}

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return self._transposed(x, weight, bias).T.contiguous().to(x.dtype)

    def gated_linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, gelu: bool = False
    ) -> Tensor:
        both = self._transposed(x, weight, bias).to(x.dtype)
        return gated(both[0::2], both[1::2], gelu).T.contiguous().to(x.dtype)

    def logits(
        self, x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        product = self._transposed(x, weight, bias).T
        return product.contiguous() if out is None else out.copy_(product)

    def _transposed(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Fp8Weight):
            x, weight = dequantise(*quantise_rows(x)), dequantise(weight.codes, weight.scales)
        rest, weight, parts = x.float(), weight.float(), []
        if len(x) % _TILE:
            rest = F.pad(rest, (0, 0, 0, -len(x) % _TILE))
        while len(rest):
            fitting = (height for height in _HEIGHTS if height <= len(rest))
            height = next(height for height in fitting if self._usable(height, weight.shape))
            parts.append(_product(rest[:height], weight))
            rest = rest[height:]
        out = (parts[0] if len(parts) == 1 else torch.cat(parts, 1))[:, : len(x)]
        return out if bias is None else out.add_(bias[:, None])

    def _usable(self, height: int, shape: torch.Size) -> bool:
        # The host program may change either setting at any time.
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        key = (height, shape, torch.get_num_threads(), precision)
        if key not in self._verified:
            self._verified[key] = _agrees_with_tiles(height, shape)
        if height == _TILE and not self._verified[key]:
            raise EngineStateError(
                f"float32 matrix products on this CPU (precision setting {precision!r}) are "
                "inexact or depend on the row's place, so results would not be reproducible; "
                'call torch.set_float32_matmul_precision("highest")'
            )
        return self._verified[key]


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(weight, x.T)  # Up to twice as fast as x @ weight.T on few rows.


def _agrees_with_tiles(height: int, shape: torch.Size) -> bool:
    """Whether one random row gives a tile's float32 result at every place of a call this tall."""
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(62, shape[1], generator=generator, dtype=torch.float32)
    row, weight = samples[:1], samples[1 + torch.arange(shape[0]) % 61]
    expected = _product(row.repeat(_TILE, 1), weight)[:, :1]
    exact = weight[:61].double() @ row.double().T
    accurate = (expected[:61] - exact).norm() <= 1e-5 * exact.norm()
    return bool(accurate and (_product(row.repeat(height, 1), weight) == expected).all())
