"""The engine's end of a transfer: a thread that serves senders, one request at a time."""

import threading
from collections import defaultdict
from contextlib import closing

import torch

from rollout.rpc.server import Client, Server
from rollout.weights.transfer.session import Host, Session


class Receiver:
    def __init__(self, host: Host, address: str, secret: str | None) -> None:
        self._host, self._server = host, Server(address, secret)
        self.address = self._server.address
        self.thread = threading.Thread(target=self._run, name="rollout-receiver", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Its thread ends soon after."""
        self._server.is_stopping = True

    def _run(self) -> None:
        if (device := self._host.store.device).type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())
        with closing(self._server) as server:
            sessions = defaultdict[Client, Session](lambda: Session(self._host, server))
            while not server.is_stopping:
                if (request := server.next_request()) is not None:
                    sessions[request.client].serve(request)
                for client in [each for each in sessions if each.is_gone]:
                    sessions.pop(client).leave()
            for session in sessions.values():
                session.leave()
