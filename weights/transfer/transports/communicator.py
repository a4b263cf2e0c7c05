"""An NCCL communicator on which no call blocks, made with the library that torch has loaded.

Torch's own `ProcessGroupNCCL` is not used because its watchdog ends the whole process when a rank
dies, and only an environment variable can stop that.
"""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from rollout.errors import TransferError
from rollout.weights.transfer.transports.base import Setup

_SUCCESS, _IN_PROGRESS = 0, 7
UINT8 = 1


class UniqueId(ctypes.Structure):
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


def new_unique_id() -> bytes:
    library, unique_id = load(), UniqueId()
    check(library, library.ncclGetUniqueId(ctypes.byref(unique_id)))
    return bytes(unique_id)


class Communicator:
    def __init__(self, setup: Setup, unique_id: bytes) -> None:
        self._setup = setup
        self._library = load()
        self._handle = ctypes.c_void_p()
        self._stream = torch.cuda.Stream(setup.device)
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21400, 0, -(2**31))
        arguments = (setup.world, UniqueId.from_buffer_copy(unique_id), setup.rank)
        try:
            self._call(
                "ncclCommInitRankConfig",
                ctypes.byref(self._handle),
                *arguments,
                ctypes.byref(config),
            )
        except BaseException:
            self.close()
            raise

    def broadcast(self, data: Tensor) -> Callable[[], None]:
        """Starts after the work on the current stream. Returns a call that waits for the end."""
        self._stream.wait_stream(torch.cuda.current_stream(self._setup.device))
        address, size = ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(data.nbytes)
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        self._call("ncclBroadcast", address, address, size, UINT8, 0, self._handle, stream)
        done = self._stream.record_event()
        return lambda: self._setup.wait_until(
            lambda: done.query() & self._is_settled(), "an NCCL broadcast"
        )

    def close(self) -> None:
        """Also ends a broadcast that is waiting for a dead rank."""
        if self._handle:
            with torch.cuda.device(self._setup.device):
                self._library.ncclCommAbort(self._handle)
            self._handle = ctypes.c_void_p()

    def _call(self, name: str, *arguments: object) -> None:
        with torch.cuda.device(self._setup.device):
            check(self._library, getattr(self._library, name)(*arguments))
        self._setup.wait_until(self._is_settled, name)

    def _is_settled(self) -> bool:
        status = ctypes.c_int()
        check(
            self._library, self._library.ncclCommGetAsyncError(self._handle, ctypes.byref(status))
        )
        check(self._library, status.value)
        return status.value == _SUCCESS


def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise TransferError(f'NCCL could not be loaded ({error}); use "gloo"') from error
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def check(library: ctypes.CDLL, status: int) -> None:
    if status not in (_SUCCESS, _IN_PROGRESS):
        raise TransferError(f"NCCL failed: {library.ncclGetErrorString(status).decode()}")
