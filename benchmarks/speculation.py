"""Times small batches with and without speculation, on a chat model's real weights."""

import argparse
import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rollout import Engine, Rollout, SamplingParams, train

_OPEN_ENDED = (
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "Explain why the sky is blue, and why a sunset is red.",
    "A train covers 180 km in 2.5 hours. How long does it need for 300 km? Think step by step.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
)
_PASSAGE = (
    "The harbour town wakes long before sunrise. Boats leave in a loose line, their lamps swinging "
    "over the black water, while the bakers light their ovens and the first bus climbs the hill to "
    "the school. By noon the market is loud with gulls and bargaining, and by evening the nets "
    "hang drying along the wall, where children dare each other to walk to the end of the pier."
)
_CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item["quantity"] > 0:
            subtotal += item["price"] * item["quantity"]
    discount = 0.1 * subtotal if subtotal > 100 else 0
    return round((subtotal - discount) * (1 + tax_rate), 2)
"""
_EDITING = (
    f"Repeat this text exactly:\n\n{_PASSAGE}",
    f"Add a docstring to this function, and show the whole function:\n\n```python\n{_CODE}```",
    f"Fix the spelling in this text:\n\n{_PASSAGE.replace('bakers', 'bakkers')}",
    f"Rename subtotal to amount, and show the whole function:\n\n```python\n{_CODE}```",
)


def train_once(model: Any, rollouts: list[Rollout], rate: float) -> None:
    """One Adam step, in which every other rollout is the better one."""
    ids = [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]
    logprobs = train.logprob(model, *ids)
    torch.stack([(-1) ** nth * each.mean() for nth, each in enumerate(logprobs)]).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0).step()
    model.zero_grad()


def deepen(model: Any, layers: int) -> None:
    """Appends layers that add nothing. The tokens stay, and a step costs a larger model's time."""
    stack = model.model.layers
    while len(stack) < layers:
        stack.append(idle := copy.deepcopy(stack[0]).requires_grad_(False))
        idle.self_attn.o_proj.weight.zero_()
        idle.mlp.down_proj.weight.zero_()
    model.config.num_hidden_layers = len(stack)


def in_parts(items: list[Any], size: int) -> list[list[Any]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def compare(
    plain: Engine, speculating: Engine, batch: int, texts: tuple[str, ...], params: SamplingParams
) -> tuple[list[Rollout], str]:
    """Returns the rollouts, which must be the same, and a table's cells."""
    chats, seconds, results = [[{"role": "user", "content": text}] for text in texts], [], []
    accepted = -speculating.stats()["accepted_tokens"]
    for engine in (plain, speculating):
        start = time.perf_counter()
        batches = in_parts(chats, batch)
        results.append(
            [r for some in batches for r in engine.generate(some, params, progress=False)]
        )
        seconds.append(time.perf_counter() - start)
    if results[0] != results[1]:
        raise SystemExit("speculation changed the output")
    accepted += speculating.stats()["accepted_tokens"]
    tokens, (off, on) = sum(len(each.token_ids) for each in results[0]), seconds
    return results[0], f"{tokens / (tokens - accepted):.2f} | {off:.3g} | {on:.3g} | {off / on:.2f}"


def measure(arguments: argparse.Namespace, temperature: float) -> Iterator[tuple[str, str]]:
    params = SamplingParams(seed=0, max_tokens=arguments.max_tokens, temperature=temperature)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    deepen(model.to("cuda" if torch.cuda.is_available() else "cpu"), arguments.layers)
    options = {"tokenizer": arguments.model, "kv_tokens": 4096}
    with (
        Engine(train.align(model), **options) as plain,
        Engine(model, speculation=arguments.drafter, **options) as speculating,
    ):
        race = partial(compare, plain, speculating, arguments.batch)
        for texts in (_EDITING, _OPEN_ENDED, _OPEN_ENDED):  # Warms up. The last has drafts.
            others = tuple(f"Please: {text}" for text in texts)
            race(others, replace(params, max_tokens=12))
        yield "Editing or copying", race(_EDITING, params)[1]
        rollouts, cells = race(_OPEN_ENDED, params)
        yield "Open-ended", cells
        train_once(model, rollouts, arguments.learning_rate)
        plain.update_weights(model)
        speculating.update_weights(model)
        if temperature:
            yield "Second epoch, same seed", race(_OPEN_ENDED, params)[1]
        name = "Second epoch, new seed" if temperature else "Second epoch"
        yield name, race(_OPEN_ENDED, replace(params, seed=1))[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m rollout.benchmarks.speculation", description=__doc__
    )
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--drafter", default="suffix", help="or a draft model")
    parser.add_argument("--batch", type=int, default=1, choices=range(1, len(_EDITING) + 1))
    parser.add_argument("--layers", type=int, default=0, help="pads the model with idle ones")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--learning-rate", type=float, default=1e-6, help="between the epochs")
    arguments = parser.parse_args()
    print("| Prompts | Temperature | Tokens per step | Off, s | On, s | Speed-up |")
    print("|---" * 6 + "|")
    for temperature in arguments.temperatures:
        for name, cells in measure(arguments, temperature):
            print(f"| {name} | {temperature:g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
