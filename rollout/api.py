"""The `Engine`."""

import functools
import json
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.distributed import ProcessGroup

from rollout import checks
from rollout.blocking import BlockingCall
from rollout.chat.template import ChatOptions
from rollout.conversation import Conversation
from rollout.drafts import load_draft, reload_draft
from rollout.engine.execution import worker_loop
from rollout.engine.executor import Executor, LocalExecutor
from rollout.engine.lifecycle import Lifecycle
from rollout.engine.loop import Batcher
from rollout.engine.models.heads import Head
from rollout.engine.options import (
    Options,
    check_vocab_limit,
    has_fp8_weights,
    resolve_devices,
    resolve_dtype,
)
from rollout.engine.parallel.group import TPGroup
from rollout.engine.recorder import Trace
from rollout.engine.sequence import Output, Rank
from rollout.engine.sequence import Sequence as EngineSequence
from rollout.errors import EngineStateError, ModelError, RequestError, WeightError
from rollout.inputs import ChosenIds, InputProcessor, require_head, split_chosen_ids
from rollout.loading import FoundModel, find_model
from rollout.outputs import to_rollout, to_score, to_value
from rollout.prompts import Prompt, Vocabulary, as_batch
from rollout.request import Request
from rollout.results import Rollout, Score, Value
from rollout.sampling.params import SamplingParams, ScoringParams
from rollout.weights.sources import Entries, Source, random_entries, read_source
from rollout.weights.update import Update, UpdateOptions

Device = str | int | torch.device


class Engine:
    """Samples from a policy, in this process, with results that depend on nothing but the weights,
    the prompt, the sampling settings, the seed and the sample index. Any thread may call it.

    Args:
        model: A hub id, a folder, or a live transformers model, whose weights are copied.
        tokenizer: A tokenizer, hub id or folder. By default, the one in the model's folder.
            Without one the engine takes and gives ids only.
        revision: A branch, tag or commit of a hub id.
        dtype: "auto" is bfloat16 on a GPU and float32 on a CPU. Logprobs are always float32.
        load: "random" makes weights up, for benchmarks. "empty" waits for `update_weights`.
        seed: Starts the stream that unseeded requests take their seeds from.
        memory: A share of the GPU memory that is free now (a float), or bytes (an int).
        kv_tokens: The size of the KV pool, overriding `memory`.
        host_kv: Bytes of host memory for the KV and recurrent states that leave the pool.
        max_model_len: By default, the smaller of the model's limit and the KV pool.
        max_running, max_step_tokens, prefix_cache, cuda_graphs: These affect speed only.
        attention: "flashinfer" uses that library's attention, which gives up the fixed bits.
        weight_dtype: "fp8" quantises the projections as they are loaded or updated. "auto" does
            so only for an FP8 checkpoint.
        kv_dtype: "fp8" rounds the keys and values, so that the pool holds twice the tokens.
        speculation: "suffix", "mtp", or a draft head or model given as `model` is. It affects
            speed only.
        vocab_limit: Ids from this one up have no probability, in sampling and in scoring. For a
            model whose head is padded beyond its tokenizer, pass `len(tokenizer)`.
        max_adapters, max_adapter_rank: The room that is kept for `load_adapter`.
        tensor_parallel: Spreads the model over so many devices, with the same results: `device`
            and those after it, or a list of them. Given a process group, each of its processes is
            one rank, on its own `device`, and all make the same calls.
    """

    _runs_on_a_process_group = False  # True in the subclass that `Engine(...)` then makes.

    def __new__(cls, *arguments: object, tensor_parallel: object = 1, **options: object) -> Self:
        if cls is Engine and isinstance(tensor_parallel, ProcessGroup):
            cls = next(each for each in cls.__subclasses__() if each._runs_on_a_process_group)
        return super().__new__(cls)

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        device: Device | Sequence[Device] = "auto",
        dtype: str | torch.dtype = "auto",
        load: Literal["checkpoint", "random", "empty"] = "checkpoint",
        seed: int = 0,
        memory: float | int = 0.85,
        kv_tokens: int | None = None,
        host_kv: int = 0,
        max_model_len: int | None = None,
        max_running: int = 256,
        max_step_tokens: int = 8192,
        prefix_cache: bool = True,
        cuda_graphs: bool = True,
        attention: Literal["invariant", "flashinfer"] = "invariant",
        weight_dtype: Literal["auto", "fp8"] = "auto",
        kv_dtype: Literal["auto", "fp8"] = "auto",
        speculation: str | os.PathLike[str] | nn.Module | None = None,
        vocab_limit: int | None = None,
        max_adapters: int = 0,
        max_adapter_rank: int = 16,
        tensor_parallel: int | ProcessGroup = 1,
    ) -> None:
        checks.choice("load", load, ("checkpoint", "random", "empty"), ModelError)
        seed = checks.integer("seed", seed, error=ModelError)
        devices = self._devices(device, tensor_parallel)
        options = Options(
            device=devices[0],
            dtype=resolve_dtype(dtype, devices[0]),
            memory=memory,
            kv_tokens=kv_tokens,
            host_kv=host_kv,
            max_model_len=max_model_len,
            max_running=max_running,
            max_step_tokens=max_step_tokens,
            prefix_cache=prefix_cache,
            cuda_graphs=cuda_graphs,
            attention=attention,
            kv_dtype=kv_dtype,
            speculates=speculation is not None,
            max_adapters=max_adapters,
            max_adapter_rank=max_adapter_rank,
        )
        if attention == "flashinfer":
            warnings.warn(
                'with attention="flashinfer" results depend on the batch, and logprob() and the '
                "trainer no longer give the sampler's bits",
                stacklevel=2,
            )
        found = find_model(model, tokenizer, needs_weights=load == "checkpoint", revision=revision)
        vocab_limit = check_vocab_limit(vocab_limit, found.config.vocab_size)
        fp8_weights = has_fp8_weights(weight_dtype, found.config)
        options = replace(options, vocab_limit=vocab_limit, fp8_weights=fp8_weights)
        draft = load_draft(speculation, found, options.dtype, is_random=load == "random")
        if attention == "flashinfer" and draft and isinstance(draft.model, Head):
            raise ModelError('attention="flashinfer" does not take a draft head')
        tp_group = self._tp_group(found.config, devices)
        try:
            if tp_group.size > 1:
                options = worker_loop.initialize(tp_group, found.config, options)
            executor = LocalExecutor(found.config, options, draft, tp_group)
            self._start(executor, found, load, seed, vocab_limit, options.max_adapter_rank)
        except BaseException:
            tp_group.close()
            raise

    @property
    def version(self) -> int:
        """The version of the weights: 0 at the start, and then that of the last update."""
        return self._loop.state.version

    @property
    def fingerprint(self) -> str:
        """Names the device type, dtype and library versions for which results are bit-identical."""
        return self._lifecycle.executor.fingerprint

    @property
    def adapters(self) -> dict[str, int]:
        """The version of each adapter that is loaded."""
        return {name: each.version for name, each in self._lifecycle.adapters.by_name.items()}

    @property
    def tokenizer(self) -> Any:
        return self._inputs.vocabulary.tokenizer

    @property
    def vocab_size(self) -> int:
        return self._inputs.vocabulary.size

    @property
    def max_model_len(self) -> int:
        return self._inputs.max_length

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        progress: bool | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Rollout]:
        """Returns `n` rollouts of each prompt, prompt by prompt.

        A prompt is token ids, a string or chat messages. `params` is one for all, or one per
        prompt. Every input is checked before any runs. `progress` defaults to a bar on a terminal.
        `tools` and `chat_template_kwargs` go to the chat template, for every prompt.
        """
        self._loop.require_other_thread()
        chat = ChatOptions.checked(tools, chat_template_kwargs)
        checked = self._inputs.check(as_batch(prompts, "prompts"), params, chat)
        self._loop.require_ready()  # Before any seed is taken.
        call = BlockingCall(self._loop)
        prompt_of = {
            sample: index
            for index, each in enumerate(checked)
            for sample in self._inputs.samples(each, call, awaited=True)
        }
        del checked
        done: dict[EngineSequence, Rollout] = {}

        def keep(sample: EngineSequence) -> None:
            done[sample] = to_rollout(sample, prompt_of[sample], self._inputs.vocabulary)
            sample.output = Output()  # Or every output would be held twice.

        call.run(list(prompt_of), keep, progress)
        return [done[sample] for sample in prompt_of]

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> Request:
        """Queues one prompt and returns at once, even while the engine is paused or asleep.

        A lower `priority` runs first, and is preempted last.
        """
        self._loop.commands.require_open()
        rank = Rank(checks.integer("priority", priority))
        (checked,) = self._inputs.check(
            [prompt], params, ChatOptions.checked(tools, chat_template_kwargs)
        )
        checked.rank = rank
        return Request(checked, self._inputs, self._loop, self)

    def conversation(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Conversation:
        """An episode that starts from these chat messages. Nothing runs until it takes a turn."""
        chat = ChatOptions.checked(tools, chat_template_kwargs)
        generate = functools.partial(Engine.generate, self)  # On a process group, as rank 0 alone.
        return Conversation(messages, chat, self._inputs, generate, self.submit)

    def logprob(
        self,
        prompts: Iterable[Prompt] | Prompt,
        completions: Iterable[Prompt] | Prompt,
        *,
        temperature: float = 1.0,
        top_logprobs: int = 0,
        entropy: bool = False,
        logprob_token_ids: ChosenIds = (),
        adapter: str | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Score]:
        """Scores each completion after its prompt, with the bits that `generate` reports.

        `logprob_token_ids` is one list of ids for every position, or for each completion an array
        of [tokens, ids].
        """
        self._loop.require_other_thread()
        require_head(self._inputs.has_scalar_head, wants_scalar=False, owner="engine")
        everywhere, by_position = split_chosen_ids(logprob_token_ids)
        params = ScoringParams(
            temperature=temperature,
            top_logprobs=top_logprobs,
            entropy=entropy,
            logprob_token_ids=everywhere,
            adapter=adapter,
        )
        call = BlockingCall(self._loop)
        pairs = as_batch(prompts, "prompts"), as_batch(completions, "completions")
        sequences = self._inputs.scorings(
            *pairs, params, ChatOptions.checked(tools, chat_template_kwargs), call, by_position
        )
        return self._scores(call, sequences)

    def value(
        self,
        prompts: Iterable[Prompt] | Prompt,
        completions: Iterable[Prompt] | Prompt | None = None,
        *,
        adapter: str | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Value]:
        """Runs a reward or value model on each completion after its prompt.

        Without `completions` each prompt is a whole text, so a chat gets no generation prompt.
        """
        self._loop.require_other_thread()
        chat, call = ChatOptions.checked(tools, chat_template_kwargs), BlockingCall(self._loop)
        heads, params = as_batch(prompts, "prompts"), ScoringParams(adapter=adapter)
        tails = None if completions is None else as_batch(completions, "completions")
        sequences = self._inputs.valuings(heads, tails, params, chat, call)
        return [to_value(each) for each in self._scores(call, sequences)]

    def update_weights(
        self,
        source: Source,
        *,
        version: int | None = None,
        partial: bool = False,
        in_flight: Literal["recompute", "keep_kv"] = "recompute",
    ) -> int:
        """Copies new weights in between two steps, and returns their version.

        Args:
            source: A module, a mapping, an iterable of (name, tensor), or a checkpoint folder.
                All but a lazy iterable are checked before anything is written.
            version: By default, one more than the current one.
            partial: Lets the source leave tensors out.
            in_flight: Running requests are computed again on the new weights, or with "keep_kv"
                go on from their old KV, which makes their output depend on timing.
        """
        options = UpdateOptions(version, partial, in_flight)
        self._loop.require_other_thread()
        return self._update(read_source(source), options)

    def update_draft_weights(self, source: Source) -> None:
        """Gives the draft head or model all new weights, between two steps or during a sleep.

        No bit, version or cached page of the policy changes, and after an error nothing has.
        """
        self._loop.require_other_thread()
        if (draft := self._lifecycle.executor.draft) is None:
            raise WeightError("the engine has no draft head or model: start it with speculation=")
        self._lifecycle.store_draft(reload_draft(draft, source))

    def load_adapter(
        self, name: str, source: nn.Module | str | os.PathLike[str], *, version: int | None = None
    ) -> int:
        """Loads or replaces a LoRA adapter between two steps, and returns its version.

        Args:
            source: A PEFT model, of which only the active adapter is read, or an adapter's folder.
            version: By default 0 for a new name, and then one more each time.
        """
        return self._lifecycle.load_adapter(name, source, version)

    def unload_adapter(self, name: str) -> None:
        """Frees an adapter's room. It must have no unfinished request."""
        self._lifecycle.unload_adapter(name)

    def listen(self, address: str = "tcp://127.0.0.1:*", *, secret: str | None = None) -> str:
        """Accepts `WeightSender`s until the engine closes, and returns the address to give them.

        Port `*` takes a free one. Any address but a loopback one needs a shared `secret`.
        """
        return self._lifecycle.listen(address, secret)

    def pause(self, mode: Literal["keep", "wait", "abort"] = "keep") -> None:
        """Freezes, finishes or aborts the requests so far, and returns when the device is idle."""
        self._lifecycle.pause(mode)

    def resume(self) -> None:
        self._lifecycle.resume()

    def abort(self) -> None:
        """Ends every request with "abort". Each keeps its output so far."""
        self._lifecycle.abort()

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        """Frees the KV pool, and moves the weights to the host (1) or discards them (2).

        Unfinished requests survive, and go on after `wake`.
        """
        self._lifecycle.sleep(level)

    def wake(self, *tags: Literal["weights", "kv_cache"]) -> None:
        """Takes back the memory of these parts, or of both."""
        self._lifecycle.wake(*tags)

    def stats(self) -> dict[str, int]:
        """Counters since the start, and gauges of the present state."""
        return self._lifecycle.stats()

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes the steps and the requests that end inside the block to a file for Perfetto."""
        trace = Trace()

        def begin(batcher: Batcher) -> None:
            if batcher.recorder.trace is not None:
                raise EngineStateError("the engine is being traced already")
            batcher.recorder.trace = trace

        self._loop.call(begin)
        try:
            with open(path, "w") as file:
                try:
                    yield
                finally:
                    json.dump({"traceEvents": trace.events[:]}, file)
        finally:
            self._loop.batcher.recorder.trace = None

    def state_dict(self) -> dict[str, int]:
        """The seed stream and the version, for a trainer's checkpoint. It has no weights."""
        seed, taken = self._inputs.seed_stream
        return {"seed": seed, "seeds_taken": taken, "version": self.version}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Call it after the weights are loaded, as an update moves the version on."""
        names = ["seed", "seeds_taken", "version"]
        if not isinstance(state, Mapping) or set(state) != set(names):
            raise RequestError(f"the state must have {names}, not {checks.shown(state)}")
        seed = checks.integer("seed", state["seed"])
        taken = checks.integer("seeds_taken", state["seeds_taken"], 0)
        self._loop.require_other_thread()
        self._update([], UpdateOptions(checks.integer("version", state["version"]), partial=True))
        self._inputs.seed_stream = seed, taken

    def checksums(self) -> dict[str, str]:
        """The SHA-256 of each weight's bytes in the engine's dtype, by checkpoint name."""
        return self._lifecycle.checksums()

    def close(self) -> None:
        """Aborts every request and releases the engine's memory and threads."""
        self._lifecycle.close()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(
        self,
        executor: Executor,
        found: FoundModel,
        load: str,
        seed: int,
        vocab_limit: int | None,
        max_adapter_rank: int,
    ) -> None:
        """After an error, nothing is left running."""
        self._loop, self._lifecycle = executor.loop, Lifecycle(executor, max_adapter_rank)
        self._config = found.config
        self._finalizer, first = weakref.finalize(self, self._lifecycle.close), UpdateOptions(0)
        try:
            self._lifecycle.start()
            length = executor.max_model_len
            self._inputs = InputProcessor(
                Vocabulary(found.config.vocab_size, found.tokenizer, length), found.end_ids, length,
                seed, executor.adapters, has_experts=bool(executor.model.moe_layers),
                has_scalar_head=executor.model.has_scalar_head, vocab_limit=vocab_limit,
            )  # fmt: skip
            if load == "checkpoint":
                self._update(read_source(found.weights), first)
            elif load == "random":
                self._update(random_entries(executor.store, seed), first)
        except BaseException as error:
            self.close()
            if isinstance(error, WeightError):
                raise ModelError(f"the model could not be loaded: {error}") from error
            raise

    def _scores(self, call: BlockingCall, sequences: list[EngineSequence]) -> list[Score]:
        done: dict[EngineSequence, Score] = {}

        def keep(each: EngineSequence) -> None:
            if each.ending is not None and each.ending.reason == "abort":
                raise EngineStateError("scoring was aborted before it finished: call it again")
            done[each] = to_score(each, self.version)

        self._loop.require_ready()
        call.run(
            [each for each in sequences if len(each.token_ids()) > len(each.prompt)], keep, False
        )
        return [done.get(each) or to_score(each, self.version) for each in sequences]

    def _update(self, entries: Entries, options: UpdateOptions) -> int:
        Update(self._lifecycle.store, options).check_source(entries)
        return self._lifecycle.update(options, lambda update: update.write_source(entries))

    def _devices(self, device: object, tensor_parallel: object) -> list[torch.device]:
        size = checks.integer("tensor_parallel", tensor_parallel, 1, ModelError)
        return resolve_devices(device, size)

    def _tp_group(self, config: Any, devices: list[torch.device]) -> TPGroup:
        return worker_loop.start_tp_group(config, devices)
