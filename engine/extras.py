"""What a job reports beyond its tokens and their logprobs."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.logprobs import Report
from rollout.sampling.mask import Mask
from rollout.sampling.params import SamplingParams, ScoringParams


class Extras:
    """Keeps its own columns of the reports, in buffers that hold no object per token."""

    def __init__(self, params: SamplingParams | ScoringParams) -> None:
        self._top, self._chosen = params.top_logprobs, len(params.logprob_token_ids)
        self._wants_entropy = isinstance(params, ScoringParams) and params.entropy
        self.wants_mask = isinstance(params, SamplingParams) and params.return_mask
        self._wants_experts = isinstance(params, SamplingParams) and params.return_experts
        self.clear()

    @classmethod
    def wanted_by(cls, params: SamplingParams | ScoringParams) -> "Extras | None":
        if isinstance(params, ScoringParams):
            flag = params.entropy
        else:
            flag = params.return_mask or params.return_experts
        flag = flag or params.adapter is not None
        return cls(params) if flag or params.top_logprobs or params.logprob_token_ids else None

    def clear(self) -> None:
        self._top_ids, self._top_logprobs = array("i"), array("f")
        self._chosen_logprobs, self._entropy = array("f"), array("f")
        self._mask_words, self._mask_sizes = array("i"), array("q")
        self._first_experts, self._later_experts = np.empty((0, 0, 0), np.uint8), bytearray()
        self.adapter_versions = array("q")

    def append(self, report: Report, lines: int | slice) -> None:
        """`report` holds arrays. It may be wider than this job wants, for a neighbour's sake."""
        if self._top:
            self._top_ids.frombytes(report.ids[lines, 1 : 1 + self._top].tobytes())
            self._top_logprobs.frombytes(report.logprobs[lines, 1 : 1 + self._top].tobytes())
        if self._chosen:
            columns = slice(report.ids.shape[1], report.ids.shape[1] + self._chosen)
            self._chosen_logprobs.frombytes(report.logprobs[lines, columns].tobytes())
        if self._wants_entropy:
            self._entropy.frombytes(report.entropy[lines].tobytes())

    def append_mask(self, run: NDArray[np.int32]) -> None:
        self._mask_words.frombytes(run.tobytes())
        self._mask_sizes.append(len(run))

    def append_experts(self, experts: NDArray[Any]) -> None:
        """A job that was preempted gets all its tokens again, and keeps those it has."""
        if len(self._first_experts):
            self._later_experts += experts[-1].tobytes()
        else:
            self._first_experts = experts.copy()

    def extend(self, more: "Extras", tokens: int) -> None:
        """Appends those of the job's next so many tokens, which another engine has kept."""
        for name, column in vars(more).items():
            if isinstance(column, array):
                getattr(self, name).extend(column)
        if self._wants_experts and tokens:
            experts = more.fields(0)["experts"]
            for end in range(len(experts) - tokens, len(experts)):
                self.append_experts(experts[: end + 1])

    def fields(self, vocab_size: int) -> dict[str, Any]:
        """Those that were asked for, under their names in a `Rollout` or a `Score`."""
        found: dict[str, Any] = {}
        if self._top:
            found["top_ids"] = np.array(self._top_ids).reshape(-1, self._top)
            found["top_logprobs"] = np.array(self._top_logprobs).reshape(-1, self._top)
        if self._chosen:
            found["chosen_logprobs"] = np.array(self._chosen_logprobs).reshape(-1, self._chosen)
        if self._wants_entropy:
            found["entropy"] = self._entropy.tolist()
        if self.wants_mask:
            found["mask"] = Mask(np.array(self._mask_words), np.array(self._mask_sizes), vocab_size)
        if self._wants_experts:
            found["experts"] = first = self._first_experts
            if self._later_experts:
                later = np.frombuffer(self._later_experts, first.dtype)
                found["experts"] = np.concatenate((first, later.reshape(-1, *first.shape[1:])))
        return found
