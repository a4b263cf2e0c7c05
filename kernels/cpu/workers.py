"""The OpenMP workers that torch keeps for each thread that has computed on the CPU.

Once a process has more of them than cores, GNU OpenMP makes all of them sleep between operations
rather than spin. That slows a step of many small operations by a third, the trainer's too.
"""

import ctypes

import torch  # noqa: F401  # It loads its OpenMP into the process, if it has one.

_SOFT_PAUSE = 1
_PROCESS = ctypes.CDLL(None)
_IS_GNU = hasattr(_PROCESS, "omp_pause_resource_all") and not hasattr(_PROCESS, "kmp_set_defaults")


def dismiss_workers() -> None:
    """Ends this thread's workers. Its next parallel operation starts as many again."""
    if _IS_GNU:
        _PROCESS.omp_pause_resource_all(_SOFT_PAUSE)
