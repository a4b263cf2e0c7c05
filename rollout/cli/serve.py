"""Serves a model over HTTP, in the dialects of SGLang, vLLM and OpenAI."""

import argparse
import os
import resource
import signal
import sys

from rollout import Engine, RolloutError
from rollout.cli import flags
from rollout.server.settings import LOGPROBS_MODES, Settings

_SERVER: flags.Flags = {
    "host": {"help": f"by default {Settings.host}; any but a loopback one needs an API key"},
    "port": {"type": int, "help": f"by default {Settings.port}; 0 takes a free one"},
    "api_key": {"help": "guards every route but health; by default ROLLOUT_API_KEY"},
    "served_model_name": {"help": "the name that clients give; by default the model's"},
    "max_body_bytes": {"type": int, "help": f"by default {Settings.max_body_bytes}"},
    "transfer_timeout": {"type": float, "help": "seconds to wait for a trainer's next move"},
    "health_timeout": {"type": float, "help": "seconds after which the engine counts as stuck"},
    "logprobs_mode": {"choices": list(LOGPROBS_MODES), "help": "that of the tokens drawn"},
    "raw_input_logprobs": {**flags.SWITCH, "help": "/generate scores a prompt at temperature 1"},
    "parse_reasoning": {**flags.SWITCH, "help": "in every chat, and not only in those with tools"},
    "return_sampling_mask": {**flags.SWITCH, "help": "with every filtered sample"},
    "enable_return_routed_experts": {**flags.SWITCH, "help": "with every sample"},
    "vllm_version": {"help": "the trainer's release of vLLM, which decides how it packs weights"},
}
_ADAPTERS: flags.Flags = {
    "max_adapters": {"type": int, "help": "the room for LoRA adapters; by default none"},
    "max_adapter_rank": {"type": int, "help": "the highest rank of one"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_flags(parser, "server", _SERVER)
    flags.add_flags(parser, "adapters", _ADAPTERS)


def run(arguments: argparse.Namespace) -> int:
    try:
        from rollout.server.app import Server
    except ModuleNotFoundError as error:
        advice = 'pip install "rollout-engine[server]"'
        raise RolloutError(f"this command needs {error.name}: {advice}") from error
    defaults = {
        "served_model_name": arguments.model,
        "api_key": os.environ.get("ROLLOUT_API_KEY") or None,
    }
    settings = Settings(**defaults | flags.given(arguments, [*_SERVER, "device"]))
    # All ranks of a weight group must agree on this. SGLang's trainers turn it off; vLLM does not.
    if settings.vllm_version is None:
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
    options = flags.given(arguments, [*flags.ENGINE, *_ADAPTERS])
    with settings.listen() as listener, Engine(arguments.model, **options) as engine:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # One for each client.
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engine is closed.
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        print(f"rollout serve: {settings.served_model_name} at {url}", file=sys.stderr, flush=True)
        Server(engine, settings).run([listener])
    return 0
