"""Makes a caller's results of the sequences that have ended."""

from typing import Any

import numpy as np

from rollout.engine.sequence import NO_TOKEN_LEFT, Sequence
from rollout.prompts import Vocabulary
from rollout.results import Rollout, Score, Timing, Value
from rollout.sampling.grammar_state import grammar_failure
from rollout.sampling.mask import Mask
from rollout.sampling.params import ScoringParams, chosen_count


def to_rollout(sequence: Sequence, prompt_index: int, vocabulary: Vocabulary) -> Rollout:
    output, ending, params = sequence.output, sequence.ending, sequence.params
    assert ending is not None
    tokens, fields, error = output["token_ids"].tolist(), _shared_fields(sequence), ending.error
    if ending == NO_TOKEN_LEFT:
        error = grammar_failure(sequence, sequence.token_ids()) or error
    if sequence.thinking:
        fields["forced"] = sequence.thinking.forced(sequence.token_ids(), len(sequence.prompt))
    if sequence.adapter:
        fields["adapter_versions"] = output["adapter_versions"].tolist()
    if params.return_mask:
        fields["mask"] = Mask(output["mask_words"], output["mask_sizes"], vocabulary.size)
    if params.return_experts:
        fields["experts"] = output["experts"] if tokens else np.empty((0, 0, 0), np.uint8)
    text = None
    if vocabulary.tokenizer is not None:
        text = vocabulary.detokenizer(sequence.prompt).add(tokens, final=True)
    submitted, *later = sequence.clock.moments()
    queued, first_token, total = (moment - submitted for moment in later)
    fields["timing"] = Timing(
        queued=queued, first_token=first_token, total=total, preemptions=sequence.clock.preemptions
    )
    return Rollout(
        prompt_ids=sequence.prompt.tolist(),
        token_ids=tokens,
        versions=output["versions"].tolist(),
        text=text,
        finish_reason=ending.reason,
        stop_reason=ending.stop,
        error=error,
        prompt_index=prompt_index,
        sample_index=sequence.sample_index,
        seed=sequence.seed,
        cached_tokens=sequence.cached_tokens or 0,
        **fields,
    )


def to_score(sequence: Sequence, idle_version: int) -> Score:
    """`idle_version` stands in for an empty completion, which is never run."""
    output, fields = sequence.output, _shared_fields(sequence)
    if isinstance(sequence.params, ScoringParams) and sequence.params.entropy:
        fields["entropy"] = output["entropy"].tolist()
    if adapter := sequence.adapter:
        fields["adapter_version"] = int(next(iter(output["adapter_versions"]), adapter.version))
    return Score(version=int(next(iter(output["versions"]), idle_version)), **fields)


def to_value(score: Score) -> Value:
    """From the score of a completion with one more token, by a model with a scalar head."""
    *values, reward = score.logprobs
    return Value(
        values=values, reward=reward, version=score.version, adapter_version=score.adapter_version
    )


def _shared_fields(sequence: Sequence) -> dict[str, Any]:
    output, params = sequence.output, sequence.params
    fields: dict[str, Any] = {"logprobs": output["logprobs"].tolist()}
    for name, width, dtype in (
        ("top_ids", params.top_logprobs, np.int32),
        ("top_logprobs", params.top_logprobs, np.float32),
        ("chosen_logprobs", chosen_count(params), np.float32),
    ):
        if width:
            fields[name] = output[name].astype(dtype, copy=False).reshape(-1, width)
    return fields
