"""The flags that several commands share. One that is not given is left out of the namespace."""

import argparse
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

Flags = Mapping[str, Mapping[str, Any]]
SWITCH = {"action": "store_true"}


def json_value(text: str) -> Any:
    """JSON, or after an @ the name of a file of it."""
    try:
        return json.loads(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"not JSON, or @ and a file of it: {error}") from error


def _memory(text: str) -> float | int:
    return int(text) if text.isdecimal() else float(text)


def _character(text: str) -> str:
    if len(text := text.replace("\\t", "\t")) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError("it must be one character, and no quote or line break")
    return text


ENGINE: Flags = {
    "tokenizer": {"help": "a hub id or a folder; by default the model's"},
    "revision": {"help": "a branch, tag or commit of the model's hub id"},
    "device": {"help": "cpu, cuda or cuda:N; by default a GPU if there is one"},
    "dtype": {"choices": ["auto", "bfloat16", "float16", "float32"]},
    "weight_dtype": {"choices": ["auto", "fp8"]},
    "kv_dtype": {"choices": ["auto", "fp8"]},
    "memory": {"type": _memory, "help": "a share of the free GPU memory, or bytes"},
    "kv_tokens": {"type": int, "help": "the KV pool's size, overriding --memory"},
    "host_kv": {"type": int, "help": "bytes of host memory for KV that leaves the pool"},
    "max_model_len": {"type": int, "help": "the most tokens in a prompt and its output"},
    "max_running": {"type": int, "help": "the most samples in a step"},
    "max_step_tokens": {"type": int, "help": "the most tokens in a step"},
    "tensor_parallel": {"type": int, "help": "the number of devices that share the model"},
    "speculation": {"help": "suffix, mtp, or a draft head or model"},
    "vocab_limit": {"type": int, "help": "ids from this one up have no probability"},
}


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        spellings = [f"-{name}"] * (len(name) == 1) + [f"--{name.replace('_', '-')}"]
        group.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, **settings)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if name in arguments}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    add_flags(parser, "engine", ENGINE)


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        help="JSON Lines, a JSON array, .csv or .tsv, any of those as .gz, .parquet, or a saved "
        "dataset's folder; - is standard input",
    )
    parser.add_argument("--delimiter", type=_character, help="reads the input as CSV with this one")
    parser.add_argument("-o", "--output", default="-", help="if it exists, the run goes on in it")
    parser.add_argument("--overwrite", action="store_true", help="start the output afresh")
    parser.add_argument("--prompt-field", default="prompt", metavar="NAME")
    parser.add_argument(
        "--skip-bad-rows", action="store_true", help="report a bad row and go on, rather than stop"
    )
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="by default, on a terminal"
    )
