"""Parts of an answer in vLLM's forms, which its own route and OpenAI's both give."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

from rollout import Rollout, Score
from rollout.server.wire import Json

Alternatives = list[tuple[int, float]]


def likeliest(scored: Rollout | Score) -> list[Alternatives]:
    """For each position, (id, logprob) from the likeliest down, without ids of no probability."""
    if scored.top_ids is None or scored.top_logprobs is None:
        return [[] for _ in scored.logprobs]
    return [
        [pair for pair in zip(ids, logprobs, strict=True) if pair[1] != -math.inf]
        for ids, logprobs in zip(scored.top_ids.tolist(), scored.top_logprobs.tolist(), strict=True)
    ]


def ranked(ids: list[int], scored: Rollout | Score, most: int) -> Iterator[dict[int, Json]]:
    """For each position its own token, and then the `most` likeliest.

    A token that is not among those has the next rank, which its true rank is at least.
    """
    for token, logprob, top in zip(ids, scored.logprobs, likeliest(scored), strict=True):
        own = {token: {"logprob": logprob, "rank": most + 1 if most else None}}
        yield own | {
            other: {"logprob": its_logprob, "rank": rank}
            for rank, (other, its_logprob) in enumerate(top[:most], 1)
        }


def prompt_logprobs(prompt: list[int], score: Score, most: int) -> list[dict[int, Json] | None]:
    """The first token has no logprob."""
    return [None, *ranked(prompt[1:], score, most)]


def version_spans(versions: list[int], label: Callable[[int], str]) -> list[Json]:
    spans, start = [], 0
    for version, run in groupby(versions):
        end = start + len(list(run))
        spans.append({"version": label(version), "start": start, "end": end})
        start = end
    return spans


def usage(prompts: list[list[int]], rollouts: list[Rollout], n: int) -> Json:
    read, drawn = sum(map(len, prompts)), sum(len(each.token_ids) for each in rollouts)
    cached = sum(each.cached_tokens for each in rollouts[::n])
    return {
        "prompt_tokens": read,
        "completion_tokens": drawn,
        "total_tokens": read + drawn,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
