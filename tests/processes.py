"""An object in a child process, for the tests that need a real second process to kill."""

import multiprocessing
import os
import uuid


class Child:
    """`child.call(name, ...)` runs a method there. `start` and `finish` are its two halves."""

    def __init__(self, kind, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, name, *arguments):
        self._pipe.send((name, arguments))

    def finish(self):
        assert self._pipe.poll(300), "the child did not answer"
        if isinstance(result := self._pipe.recv(), BaseException):
            raise result
        return result

    def call(self, name, *arguments):
        self.start(name, *arguments)
        return self.finish()

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def _serve(pipe, kind, arguments):
    # NCCL allows two ranks on one GPU if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=uuid.uuid4().hex, NCCL_SOCKET_IFNAME="lo")
    served = kind(*arguments)
    while True:
        name, arguments = pipe.recv()
        try:
            pipe.send(getattr(served, name)(*arguments))
        except Exception as error:
            pipe.send(error)
