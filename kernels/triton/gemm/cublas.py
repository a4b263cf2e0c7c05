"""cuBLAS in place of our GEMM, for each shape on which it is seen to give the same bits.

From 128 rows to a few hundred it is up to a fifth faster on large weights, as it can multicast a
tile to two SMs, which Triton cannot. It picks its kernel by shape, and some of those use split-K,
so every shape is compared with ours first. That suits the fixed shapes of CUDA graphs.

Torch's own handle is not used: the host program can change its settings and free its workspace.
"""

import ctypes
import weakref
from ctypes import byref, c_float, c_size_t, c_void_p
from dataclasses import replace

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.fp8 import Matrix

_LEAST_ROWS, _LEAST_WEIGHTS = 128, 1 << 24
_WORKSPACE_BYTES = 32 << 20
_PLAIN, _TRANSPOSED, _SUM_IN_FLOAT32, _ANY_ALGORITHM = 0, 1, 68, -1
_FLOAT16, _BFLOAT16 = 2, 14


def with_cublas(backend: Backend) -> Backend:
    """Run each shape once before capturing it in a graph. Without the library, nothing changes."""
    try:
        library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:
        return backend
    products = _Products(library, backend)
    return replace(backend, linear=products.linear, gated_linear=products.gated_linear)


class _Products:
    def __init__(self, library: ctypes.CDLL, ours: Backend) -> None:
        self._library, self._ours = library, ours
        self._handle = c_void_p()
        self._workspace: Tensor | None = None
        self._agrees: dict[tuple[int, ...], bool] = {}

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if bias is None and isinstance(weight, Tensor) and self._serves(x, weight):
            return self._multiply(x, weight)
        return self._ours.linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, gelu: bool = False
    ) -> Tensor:
        # Ours fuses the activation into its epilogue, so at _LEAST_ROWS it is still the faster.
        is_tall = len(x) > _LEAST_ROWS
        if bias is None and is_tall and isinstance(weight, Tensor) and self._serves(x, weight):
            return self._ours.gate(self._multiply(x, weight), gelu)
        return self._ours.gated_linear(x, weight, bias, gelu)

    def _serves(self, x: Tensor, weight: Tensor) -> bool:
        if x.itemsize != 2 or len(x) < _LEAST_ROWS or weight.numel() < _LEAST_WEIGHTS:
            return False
        if x.data_ptr() % 256 or weight.data_ptr() % 256:  # cuBLAS also picks by alignment.
            return False
        if (shape := (len(x), *weight.shape)) not in self._agrees:
            self._agrees[shape] = self._try(torch.empty_like(x), torch.empty_like(weight))
        return self._agrees[shape]

    def _try(self, x: Tensor, weight: Tensor) -> bool:
        """In every other row the two halves of the sum cancel. What is left is its rounding error,
        which shows any change of order even in 16 bits."""
        generator, half = torch.Generator(x.device).manual_seed(0), x.shape[1] // 2
        x.normal_(generator=generator)
        weight.normal_(generator=generator)
        weight[:, half:] = weight[:, :half]
        x[::2, half:] = -x[::2, :half]
        return torch.equal(self._multiply(x, weight), self._ours.linear(x, weight, None))

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._workspace is None:
            self._call("cublasCreate_v2", byref(self._handle))
            weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
            self._workspace = x.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
        handle, stream = self._handle, c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call("cublasSetStream_v2", handle, stream)
        workspace = c_void_p(self._workspace.data_ptr()), c_size_t(_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", handle, *workspace)

        rows, (columns, depth) = len(x), weight.shape
        out, kind = x.new_empty(rows, columns), _FLOAT16 if x.dtype == torch.float16 else _BFLOAT16
        self._call(  # Its matrices are column-major, so this is weight @ x.T.
            "cublasGemmEx", handle, _TRANSPOSED, _PLAIN, columns, rows, depth, byref(c_float(1)),
            c_void_p(weight.data_ptr()), kind, depth, c_void_p(x.data_ptr()), kind, depth,
            byref(c_float(0)), c_void_p(out.data_ptr()), kind, columns,
            _SUM_IN_FLOAT32, _ANY_ALGORITHM,
        )  # fmt: skip
        return out

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")
