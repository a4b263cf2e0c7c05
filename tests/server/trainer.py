"""A sender built as SGLang's trainers build theirs. It knows nothing of this project."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world


class Trainer:
    def __init__(self, backend):
        self._backend, self._device = backend, "cuda" if backend == "nccl" else "cpu"
        self._pool, self._groups = ThreadPoolExecutor(1), {}
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        torch.zeros(1, device=self._device)

    def join(self, url, name="trainer"):
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        listener, timeout = socket.create_server(("127.0.0.1", 0)), timedelta(seconds=120)
        host, port = listener.getsockname()
        body = {"master_address": host, "master_port": str(port), "rank_offset": 1, "world_size": 2}
        joined = self._post("/init_weights_update_group", name, body | {"backend": self._backend})
        store = dist.TCPStore(host, port, 2, True, timeout, master_listen_fd=listener.detach())
        group, _ = _new_process_group_helper(
            2, 0, [], self._backend, dist.PrefixStore(name, store), group_name=name, timeout=timeout
        )
        _world.pg_group_ranks[group] = {0: 0, 1: 1}
        self._groups[name] = group
        return joined.result()

    def leave(self, name):
        left = self._post("/destroy_weights_update_group", name, {})
        dist.destroy_process_group(self._groups.pop(name))
        return left.result()

    def send(self, path, names, fields, group="trainer"):
        """Returns the answer's status and message."""
        tensors = self._load(path, names)
        body = described(names, tensors) | fields
        if fields.get("load_format") == "flattened_bucket":
            tensors = [torch.cat([each.flatten().view(torch.uint8) for each in tensors])]
        answered = self._post("/update_weights_from_distributed", group, body)
        self._broadcast(tensors, group)
        return answered.result()

    def broadcast_and_fail(self, path, names, signal_name):
        """The test makes the HTTP call, so that someone is left to read the answer."""
        self._broadcast(self._load(path, names), "trainer")
        os.kill(os.getpid(), getattr(signal, signal_name))

    def _load(self, path, names):
        stored = load_file(path)
        return [stored[name].to(self._device) for name in names]

    def _broadcast(self, tensors, group):
        works = [dist.broadcast(each, 0, self._groups[group], async_op=True) for each in tensors]
        for work in works:
            work.wait()
        if self._device == "cuda":
            torch.cuda.synchronize()

    def _post(self, path, group, body):
        def post():
            response = self._http.post(path, json=body | {"group_name": group})
            return response.status_code, response.json()["message"]

        return self._pool.submit(post)


def described(names, tensors):
    return {
        "names": names,
        "dtypes": [str(each.dtype).removeprefix("torch.") for each in tensors],
        "shapes": [list(each.shape) for each in tensors],
    }
