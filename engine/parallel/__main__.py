"""A worker's process. It ends when its connection to rank 0 does."""

import os
import sys

import torch

from rollout.engine.execution import worker_loop
from rollout.engine.parallel import processes

path, rank, size, device = sys.argv[1:]
tp_group = worker_loop.tp_group_of(int(rank), int(size), {0: processes.connect(path, int(rank))})
worker_loop.run(tp_group, torch.device(device))
os._exit(0)  # A thread may still be waiting for a rank that has gone.
