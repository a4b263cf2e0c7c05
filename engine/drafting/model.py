"""Drafts with a smaller model, which draws with the policy's own noise.

Where the two distributions are alike, the same noise picks the same token at any temperature. The
model's KV has the page numbers of the policy's. It is computed only when a row is first drafted
for, so a full batch does not pay for it.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rollout.engine.drafting.cost import StepCost
from rollout.engine.drafting.drafter import Tokens
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.scheduling.drafts import DEPTH
from rollout.engine.scheduling.plan import NO_LORA, Plan
from rollout.engine.scheduling.scheduler import Limits
from rollout.engine.sequence import Sequence
from rollout.kernels.batch import LAST_DRAWN
from rollout.kernels.layout import PAGE, unroll
from rollout.sampling.params import SamplingParams

_PRIOR_RATE = 0.75  # Of acceptance.
_DECAY = 0.998  # Per step, so that a model that did badly is tried again now and then.
_TRIALS_KEPT = 60


class ModelDrafter:
    def __init__(self, runner: ModelRunner, limits: Limits) -> None:
        self._runner, self._limits = runner, limits
        cost = StepCost.measured(runner.time_step, [1])
        self.seconds_per_depth = float(cost.seconds(1)) + cost.stall
        self._sequences: dict[int, Sequence] = {}
        self._computed = np.zeros(limits.table_rows, np.int64)  # Tokens whose KV this model has.
        self._drafted_at = np.zeros(limits.table_rows, np.int64)
        self._drafts = np.full((limits.table_rows, DEPTH + 1), -1, np.int32)
        self._tallies = np.zeros((limits.table_rows + 1, 2))  # (hits, trials) by row, then of all.

    def follow(self, plan: Plan) -> None:
        for row, sequence, _ in plan.new_samples():
            self._sequences[row], self._computed[row] = _without_processors(sequence), 0
            self._drafts[row], self._tallies[row] = -1, 0

    def learn(self, drawn: Tokens, logprobs: NDArray[np.float32]) -> None:
        (rows, positions, token_ids), tallies = drawn, self._tallies
        guesses = self._drafts[rows, np.clip(positions - self._drafted_at[rows], 0, DEPTH)]
        results = np.column_stack((guesses == token_ids[rows, positions], guesses >= 0))
        np.add.at(tallies, rows, results)
        tallies[-1] += results.sum(0)
        tallies *= _DECAY * _TRIALS_KEPT / np.maximum(tallies[:, 1:], _TRIALS_KEPT)
        self._drafts[rows] = -1
        # A row's last token replaces a rejected draft or follows them all: KV is stale from there.
        self._computed[rows] = np.minimum(self._computed[rows], positions)

    def chances(self, last: Tokens) -> NDArray[np.float64]:
        (hits, trials), (all_hits, all_trials) = self._tallies[last.rows].T, self._tallies[-1]
        usual = (all_hits + 16 * _PRIOR_RATE) / (all_trials + 16)
        rates = (hits + 8 * usual) / (trials + 8)
        chances: NDArray[np.float64] = rates[:, None] ** np.arange(1, DEPTH + 1)
        return chances

    def draft(
        self, last: Tokens, counts: NDArray[np.int64], pages: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        drafts, some = np.zeros((len(counts), counts.max()), np.int32), np.flatnonzero(counts)
        rows, positions = last.rows[some], last.positions[some]
        last, counts, pages = Tokens(rows, positions, last.token_ids), counts[some], pages[some]
        self._runner.sampler.admit(
            [
                (row, self._sequences[row], last.token_ids[row, : position + 1])
                for row, position in zip(rows.tolist(), positions.tolist(), strict=True)
            ]
        )
        outputs = [self._catch_up(last, pages)]
        for depth in range(1, counts.max()):  # Each reads the token before it on the device.
            on = counts > depth
            unseen = np.full(on.sum(), LAST_DRAWN, np.int32)
            plan = _plan(rows[on], positions[on] + depth, np.ones_like(rows[on]), pages[on], unseen)
            outputs.append(self._run(replace(plan, drawing=np.arange(len(unseen))), last))
        for depth, output in enumerate(outputs):
            output.wait()
            assert output.drawn is not None
            tokens, _ = output.drawn.tokens_and_logprobs()
            drafts[some[counts > depth], depth] = np.maximum(tokens, 0)

        self._computed[rows], self._drafted_at[rows] = positions + counts, positions + 1
        is_drafted = np.arange(drafts.shape[1]) < counts[:, None]
        self._drafts[rows, : drafts.shape[1]] = np.where(is_drafted, drafts[some], -1)
        return drafts

    def _catch_up(self, last: Tokens, pages: NDArray[np.int32]) -> StepOutput:
        """Computes the KV that the rows lack, and draws the first token of each draft."""
        (rows, positions, _), limits = last, self._limits
        starts = self._known_prefixes(last, pages)
        # Chunked prefill, until the rest fits in one decode step, which a CUDA graph runs.
        while (behind := positions - starts).sum() + len(rows) > limits.entries:
            counts = np.diff(np.minimum(behind.cumsum(), limits.step_tokens), prepend=0)
            on = counts > 0
            entry, nth = unroll(counts)
            tokens = self._token_ids(last, rows[entry], starts[entry] + nth)
            self._runner.forward(_plan(rows[on], starts[on], counts[on], pages[on], tokens))
            starts += counts
        entry, nth = unroll(behind + 1)
        at = rows[entry], starts[entry] + nth
        plan = _plan(*at, np.ones_like(entry), pages[entry], self._token_ids(last, *at))
        return self._run(replace(plan, drawing=(behind + 1).cumsum() - 1), last)

    def _known_prefixes(self, last: Tokens, pages: NDArray[np.int32]) -> NDArray[np.int64]:
        """Where each row's prefill starts. A shared page is computed only for its first row."""
        starts: NDArray[np.int64] = self._computed[last.rows]
        for entry in np.flatnonzero(starts == 0):
            reach = np.where(np.arange(len(starts)) < entry, last.positions, starts)
            shared = (pages == pages[entry]).cumprod(1).sum(1) * PAGE
            starts[entry] = min(np.minimum(shared, reach).max(), last.positions[entry])
        return starts

    def _token_ids(
        self, last: Tokens, rows: NDArray[np.int64], positions: NDArray[np.int64]
    ) -> NDArray[np.int32]:
        """Token ids, clamped, as the policy's vocabulary may be padded further than this one's."""
        return np.minimum(last.token_ids[rows, positions], self._runner.model.vocab_size - 1)

    def _run(self, plan: Plan, last: Tokens) -> StepOutput:
        return self._runner.sample(plan, self._runner.forward(plan), last.token_ids)


def _plan(
    rows: NDArray[np.int64],
    starts: NDArray[np.int64],
    counts: NDArray[np.int64],
    pages: NDArray[np.int32],
    tokens: NDArray[np.int32],
) -> Plan:
    zeros = np.zeros_like(rows)
    return Plan(
        rows, zeros, starts, counts, zeros, zeros + NO_LORA, pages[None], tokens, drawing=zeros[:0]
    )


def _without_processors(sequence: Sequence) -> Sequence:
    """Logits processors would need each drafted token on the host before the next is drawn."""
    own = sequence.params
    params = SamplingParams(
        temperature=own.temperature, top_k=own.top_k, top_p=own.top_p, min_p=own.min_p
    )
    return Sequence(sequence.prompt, params, seed=sequence.seed, sample_index=sequence.sample_index)
