"""The pool's record of one job, from which any replica can go on with it."""

from dataclasses import dataclass, field

import numpy as np

from rollout.engine.sequence import Output
from rollout.engine.task import Job
from rollout.pool.handle import Handle
from rollout.pool.messages import Piece, Sampling, Scoring
from rollout.sampling.draw import Draw


@dataclass(eq=False)
class Ticket:
    job: Job
    replica: Handle | None = None
    charge: int = 0  # Its part of that replica's load.
    is_aborted: bool = False
    deaths: int = 0  # Of replicas that were running it.
    company: int | None = None  # If it is under suspicion, the most jobs that its replica may have.
    key: int = 0
    _pieces: list[Output] = field(default_factory=list)

    def output(self) -> Output:
        if self._pieces:
            parts = (vars(each).values() for each in (self.job.output, *self._pieces))
            columns = zip(*parts, strict=True)
            self.job.output, self._pieces = Output(*map(np.concatenate, columns)), []
        return self.job.output

    def tokens_left(self) -> int:
        job = self.job
        return job.max_tokens - len(self.output().tokens) if job.given is None else len(job.given)

    def work(self) -> Sampling | Scoring:
        job, settings = self.job, self.job.task.settings
        if not isinstance(settings, Draw):
            return Scoring(self.key, job.prompt, settings, job.given)
        draw = settings.params, settings.seed, settings.sample_index
        is_followed = job.task.streamed is not None
        return Sampling(self.key, job.prompt, *draw, job.max_tokens, self.output(), is_followed)

    def take(self, piece: Piece) -> None:
        job = self.job
        self._pieces.append(piece.output)
        if job.cached_tokens is None:
            job.cached_tokens = piece.cached_tokens
        if job.task.extras is not None and piece.extras is not None:
            job.task.extras.extend(piece.extras, len(piece.output.tokens))
