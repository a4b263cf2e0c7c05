"""NCCL communicators, made with the library that torch has loaded. They only move bytes.

Torch's own `ProcessGroupNCCL` is not used because its watchdog ends the whole process when another
rank dies, and only an environment variable can stop that.
"""

import ctypes
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from rollout.errors import TransferError

_SUCCESS, _IN_PROGRESS = 0, 7
_UINT8, _FLOAT32, _SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of version 2.14. Later versions fill in their other fields themselves."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("next_field", ctypes.c_int),  # Padding in 2.14, so it must read as "undefined" later.
    )


def new_unique_id(device: torch.device) -> bytes:
    library, unique_id = _load(), _UniqueId()
    with torch.cuda.device(device):
        _check(library, library.ncclGetUniqueId(ctypes.byref(unique_id)))
    return bytes(unique_id)


class _Communicator:
    def __init__(self, device: torch.device) -> None:
        self._library, self._device = _load(), device
        self._handle, self._calling = ctypes.c_void_p(), threading.Lock()

    def abort(self) -> None:
        """Ends the waits for other ranks. It may not return while a graph holds a collective."""
        is_free = self._calling.acquire(timeout=2)  # If not, the call is waiting for this.
        handle, self._handle = self._handle, ctypes.c_void_p()
        if is_free:
            self._calling.release()
        if handle:
            with torch.cuda.device(self._device):
                self._library.ncclCommAbort(handle)

    def _call(self, name: str, *arguments: object) -> None:
        with torch.cuda.device(self._device):
            _check(self._library, getattr(self._library, name)(*arguments))

    def _launch(
        self,
        name: str,
        stream: torch.cuda.Stream,
        source: Tensor,
        target: Tensor,
        *root_or_operation: int,
        as_floats: bool = False,
    ) -> None:
        count, kind = (source.numel(), _FLOAT32) if as_floats else (source.nbytes, _UINT8)
        buffers = ctypes.c_void_p(source.data_ptr()), ctypes.c_void_p(target.data_ptr())
        size, on = ctypes.c_size_t(count), ctypes.c_void_p(stream.cuda_stream)
        with self._calling:
            if not self._handle:
                raise TransferError("the NCCL communicator was aborted")
            self._call(name, *buffers, size, kind, *root_or_operation, self._handle, on)


class BlockingCommunicator(_Communicator):
    """A collective is on the current stream, or in the CUDA graph, when its call returns.

    NCCL promises an abort only for the other kind, but torch's watchdog relies on it too.
    """

    def __init__(self, unique_id: bytes, rank: int, size: int, device: torch.device) -> None:
        super().__init__(device)
        known = _UniqueId.from_buffer_copy(unique_id)
        with torch.cuda.device(device):
            every = torch.empty(size, 256, dtype=torch.uint8, device=device)
            self._call("ncclCommInitRank", ctypes.byref(self._handle), size, known, rank)
            self.all_gather(every[rank], every)  # It takes the memory for its buffers only now.
            torch.cuda.current_stream().synchronize()

    def broadcast(self, data: Tensor, root: int) -> None:
        self._launch("ncclBroadcast", torch.cuda.current_stream(self._device), data, data, root)

    def all_gather(self, own: Tensor, every: Tensor) -> None:
        self._launch("ncclAllGather", torch.cuda.current_stream(self._device), own, every)


class NonblockingCommunicator(_Communicator):
    """It has its own stream, and waits only in `wait_until(is_done, what)`, which may raise."""

    def __init__(
        self,
        unique_id: bytes,
        rank: int,
        size: int,
        device: torch.device,
        wait_until: Callable[[Callable[[], bool], str], None],
    ) -> None:
        super().__init__(device)
        self._stream, self._wait_until = torch.cuda.Stream(device), wait_until
        config = ctypes.byref(_Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21400, 0, -(2**31)))
        handle, known = ctypes.byref(self._handle), _UniqueId.from_buffer_copy(unique_id)
        try:
            self._call("ncclCommInitRankConfig", handle, size, known, rank, config)
            wait_until(self._is_settled, "ncclCommInitRankConfig")
        except BaseException:
            self.abort()
            raise

    def broadcast(self, data: Tensor, root: int = 0) -> Callable[[], None]:
        """After the work on the current stream. Returns a wait for its end."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._launch("ncclBroadcast", self._stream, data, data, root)
        return self._ending("ncclBroadcast", "an NCCL broadcast")

    def warm_up(self) -> None:
        """An all-reduce of one float32, which every rank of a vLLM group does on joining."""
        zero = torch.zeros(1, dtype=torch.float32, device=self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        zero.record_stream(self._stream)  # After a timeout it is freed before the abort.
        self._launch("ncclAllReduce", self._stream, zero, zero, _SUM, as_floats=True)
        self._ending("ncclAllReduce", "an NCCL all-reduce")()

    def _ending(self, call: str, what: str) -> Callable[[], None]:
        """A wait for the collective just launched, which is on the stream once it has settled."""
        self._wait_until(self._is_settled, call)
        done = self._stream.record_event()
        return lambda: self._wait_until(lambda: done.query() & self._is_settled(), what)

    def _is_settled(self) -> bool:
        library, status = self._library, ctypes.c_int()
        _check(library, library.ncclCommGetAsyncError(self._handle, ctypes.byref(status)))
        _check(library, status.value)
        return status.value == _SUCCESS


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise TransferError(f'NCCL could not be loaded ({error}); use "gloo"') from error
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _check(library: ctypes.CDLL, status: int) -> None:
    if status not in (_SUCCESS, _IN_PROGRESS):
        raise TransferError(f"NCCL failed: {library.ncclGetErrorString(status).decode()}")
