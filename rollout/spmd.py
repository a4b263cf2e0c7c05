"""The engine whose ranks are a trainer's processes. All make each call, and rank 0 answers it."""

import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, get_type_hints

import torch
from torch import nn

from rollout.api import Engine
from rollout.chat.messages import plain_data
from rollout.engine.core import Core
from rollout.engine.execution import worker_loop
from rollout.engine.options import resolve_device
from rollout.engine.parallel.group import TPGroup
from rollout.engine.parallel.rendezvous import on_process_group
from rollout.errors import EngineStateError, RequestError
from rollout.loading import find_model
from rollout.prompts import as_batch
from rollout.rpc.failure import Failure
from rollout.weights.entry import Entry, tensor_entry
from rollout.weights.lora import read_lora
from rollout.weights.sources import read_source
from rollout.weights.update import Update, UpdateOptions

_FACTS = ("version", "fingerprint", "adapters", "max_model_len", "vocab_size")
_Order = Literal["gather", "confirm"]  # What rank 0 may ask of the others before it answers.


def _shared(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(self: "GroupEngine", *arguments: object, **options: object) -> Any:
        act = functools.partial(method, self, *arguments, **options)
        return self._call(method, (arguments, options), act)

    return call


def _first_ranks(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(self: "GroupEngine", *arguments: object, **options: object) -> Any:
        if self._calls.rank:
            raise EngineStateError(f"{method.__name__}() is for rank 0 of the group alone")
        return method(self, *arguments, **options)

    return call


def _fact(name: str) -> Any:
    """Another rank has the value as of its last call."""
    own = getattr(Engine, name).fget
    return property(lambda self: self._facts[name] if self._calls.rank else own(self))


class GroupEngine(Engine):
    """Rank 0 is an `Engine`. Each other rank serves it from a thread, and waits for its answers on
    the host: a wait inside a collective of the trainer's could hold up the GPU that has to work.

    GPUs can hang if one rank launches a collective of the engine's and one of the trainer's in
    another order than the rest. So no rank starts on either kind until all have launched the other.
    """

    _runs_on_a_process_group = True

    def __init__(self, model: Any, *, tensor_parallel: Any, **options: Any) -> None:
        self._ranks = on_process_group(tensor_parallel)
        self._calls = on_process_group(tensor_parallel)
        weakref.finalize(self, self._calls.close)  # The last answer must go out before an exit.
        self._turn, self._facts = threading.RLock(), dict[str, Any]()
        # A sharded model needs every rank's part in its gathers, as in an update.
        is_live = isinstance(model, nn.Module) and options.get("load", "checkpoint") == "checkpoint"
        options |= {"load": "empty"} if is_live else {}
        try:
            with self._calls.guarded():
                if self._calls.rank:
                    self._start_serving(model, options)
            self._call(Engine.__init__, None, functools.partial(super().__init__, model, **options))
            if is_live:
                self.update_weights(model, version=0)
        except BaseException:
            self.close()
            raise

    version, fingerprint, adapters, max_model_len, vocab_size = map(_fact, _FACTS)
    pause, resume = _shared(Engine.pause), _shared(Engine.resume)
    sleep, wake = _shared(Engine.sleep), _shared(Engine.wake)
    stats, checksums = _shared(Engine.stats), _shared(Engine.checksums)
    unload_adapter = _shared(Engine.unload_adapter)
    state_dict, load_state_dict = _shared(Engine.state_dict), _shared(Engine.load_state_dict)
    submit, abort = _first_ranks(Engine.submit), _first_ranks(Engine.abort)
    conversation = _first_ranks(Engine.conversation)
    listen, trace = _first_ranks(Engine.listen), _first_ranks(Engine.trace)

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer if self._calls.rank else super().tokenizer

    def generate(
        self, prompts: Any, params: Any = None, *, progress: bool | None = None, **chat: Any
    ) -> Any:
        prompts = as_batch(prompts, "prompts")

        def act() -> Any:
            try:
                return Engine.generate(self, prompts, params, progress=progress, **chat)
            finally:
                with suppress(EngineStateError):  # A closed engine has nothing in flight.
                    self._loop.call(Core.collect)  # Steps may have been launched past a stop.

        return self._call(Engine.generate, (plain_data(prompts), params, _tool_names(chat)), act)

    def logprob(self, prompts: Any, completions: Any, **options: Any) -> Any:
        pair = as_batch(prompts, "prompts"), as_batch(completions, "completions")
        act = functools.partial(super().logprob, *pair, **options)
        return self._call(Engine.logprob, (plain_data(pair), _tool_names(options)), act)

    def value(self, prompts: Any, completions: Any = None, **options: Any) -> Any:
        tails = None if completions is None else as_batch(completions, "completions")
        pair = as_batch(prompts, "prompts"), tails
        act = functools.partial(super().value, *pair, **options)
        return self._call(Engine.value, (plain_data(pair), _tool_names(options)), act)

    def update_weights(self, source: Any, **options: Any) -> Any:
        settings, entries = UpdateOptions(**options), read_source(source)
        unread = iter(entries)

        def gather() -> None:
            if (entry := next(unread, None)) is not None and entry.collective:
                entry.load()

        def act() -> int:
            if isinstance(entries, list) and not any(each.collective for each in entries):
                return self._update(entries, settings)
            Update(self._lifecycle.store, settings).check_source(entries, may_gather=False)
            return self._update(self._in_turn(unread), settings)

        with torch.no_grad():
            return self._call(Engine.update_weights, settings, act, gather)

    def update_draft_weights(self, source: Any) -> Any:
        """Only rank 0 has a drafter, and only it reads the source."""
        act = functools.partial(super().update_draft_weights, source)
        return self._call(Engine.update_draft_weights, None, act)

    def load_adapter(self, name: str, source: Any, *, version: int | None = None) -> Any:
        lora: Any = read_lora(source)
        act = functools.partial(super().load_adapter, name, lora, version=version)
        return self._call(Engine.load_adapter, (name, version), act)

    def close(self) -> None:
        self._calls.close()
        if hasattr(self, "_lifecycle"):
            self._lifecycle.close()
        getattr(self, "_finalizer", self._ranks.close)()

    def _devices(self, device: object, tensor_parallel: object) -> list[torch.device]:
        return [resolve_device(device)]

    def _tp_group(self, config: Any, devices: list[torch.device]) -> TPGroup:
        return self._ranks

    def _start_serving(self, model: Any, options: dict[str, Any]) -> None:
        tokenizer, revision = options.get("tokenizer"), options.get("revision")
        found = find_model(model, tokenizer, needs_weights=False, revision=revision)
        self._tokenizer, self._config = found.tokenizer, found.config
        own = resolve_device(options.get("device", "auto"))
        thread = threading.Thread(target=worker_loop.run, args=(self._ranks, own), daemon=True)
        thread.start()
        self._finalizer = weakref.finalize(self, functools.partial(_leave, self._ranks, thread))

    def _call(
        self, method: Any, given: object, act: Callable[[], Any], gather: Callable[[], Any] = list
    ) -> Any:
        """Rank 0 acts once every rank has come to this method with the same arguments."""
        calls = self._calls
        call = [method.__name__, hashlib.sha256(repr(given).encode()).hexdigest()]
        with self._turn:
            if calls.rank:
                returns: Any = get_type_hints(method)["return"]
                answer_type: Any = tuple[returns | None, Failure | None, dict[str, Any]]
                with calls.guarded():
                    calls.send(call)
                    while isinstance(answer := calls.receive(answer_type | _Order)[0], str):
                        if answer == "gather":
                            gather()
                        else:
                            calls.send(None)
                result, failure, self._facts = answer
                if failure is not None:
                    raise failure.to_error(EngineStateError, "on rank 0: ")
                return result
            others = calls.receive(list[str])
            try:
                _require_same(call, others)
                result = act()
            except BaseException as error:
                with suppress(EngineStateError):
                    calls.send((None, Failure.of(error), self._known()))
                raise
            calls.send((result, None, self._known()))
            return result

    def _known(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FACTS if hasattr(self, "_inputs")}

    def _in_turn(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """The trainer's gather of each weight and the engine's broadcast of it take turns."""
        while True:
            self._lifecycle.store.wait_for_copies()
            self._calls.send("gather")
            entry = next(entries, None)
            gathered = None if entry is None else tensor_entry(entry.name, entry.load())
            self._calls.send("confirm")
            self._calls.receive(type(None))
            if gathered is None:
                return
            yield gathered


def _tool_names(options: dict[str, Any]) -> object:
    """A function's `repr` has its address, which differs between the ranks."""
    tools = plain_data(options.get("tools"))
    if isinstance(tools, list):
        tools = [getattr(each, "__name__", each) for each in tools]
    return plain_data(options | {"tools": tools})


def _require_same(call: list[str], others: list[list[str]]) -> None:
    for rank, other in enumerate(others, 1):
        if other != call:
            how = "with other arguments" if other[0] == call[0] else f"{other[0]}()"
            raise RequestError(
                f"rank 0 called {call[0]}() and rank {rank} called {how}: "
                "every rank of the group must make the same calls"
            )


def _leave(tp_group: TPGroup, thread: threading.Thread) -> None:
    tp_group.close()
    thread.join()
