"""A replica's jobs: makes them from the pool's work, and reports their output piece by piece."""

from collections.abc import Callable, Iterable

from rollout.chat.template import ChatOptions
from rollout.engine.core import Core
from rollout.engine.extras import Extras
from rollout.engine.sequence import NO_OUTPUT, Ending, Output
from rollout.engine.task import Job
from rollout.errors import RequestError
from rollout.jobs import Jobs, Order
from rollout.pool.messages import Breakdown, News, Piece, Sampling, Scoring
from rollout.sampling.draw import Draw


class Reporter:
    """All but `jobs_for` runs on the engine's thread."""

    def __init__(self, jobs: Jobs, post: Callable[[News], None]) -> None:
        self._jobs, self._post = jobs, post
        self._by_key: dict[int, Job] = {}
        self._keys: dict[Job, int] = {}
        self._sent: dict[Job, int] = {}  # The tokens that the pool has.

    def jobs_for(self, work: list[Sampling | Scoring]) -> dict[int, Job]:
        jobs: dict[int, Job] = {}
        orders: dict[tuple[int, int], Order] = {}
        for each in work:
            try:
                jobs[each.key] = self._job_for(each, orders)
            except RequestError as error:  # Its settings have changed since they were checked.
                self._post(
                    Piece(each.key, NO_OUTPUT, None, None, Ending("error", error=str(error)))
                )
        return jobs

    def _job_for(self, work: Sampling | Scoring, orders: dict[tuple[int, int], Order]) -> Job:
        if isinstance(work, Scoring):
            (job,) = self._jobs.scorings(
                [work.prompt], [work.given], work.params, ChatOptions(), self
            )
            job.task.blocks = False  # It waits out a broken transfer, which the pool mends.
            return job
        if (group := (id(work.prompt), id(work.params))) not in orders:
            (orders[group],) = self._jobs.orders([work.prompt], work.params, ChatOptions())
        job = self._jobs.sample(orders[group], work.seed, work.sample_index, self, blocks=False)
        job.max_tokens, job.output = work.max_tokens, work.output
        job.task.streamed = len(work.output.tokens) if work.is_followed else None
        return job

    def add(self, jobs: dict[int, Job]) -> None:
        for key, job in jobs.items():
            self._by_key[key], self._keys[job], self._sent[job] = job, key, len(job.output.tokens)

    def abort(self, core: Core, keys: list[int]) -> None:
        core.abort(self._unfinished(keys))

    def follow(self, core: Core, keys: list[int]) -> None:
        for job in self._unfinished(keys):
            self._catch_up(core, job)
            job.task.streamed = self._sent[job]

    def flush(self, core: Core) -> None:
        for job in self._keys:
            if job.given is None:  # Scoring starts again on new weights.
                self._catch_up(core, job)

    def progressed(self, job: Job, news: Output) -> None:
        task = job.task
        self._post(Piece(self._keys[job], news, task.extras, job.cached_tokens, job.ending))
        self._sent[job] += len(news.logprobs)
        if task.extras is not None and isinstance(task.settings, Draw):
            task.extras = Extras.wanted_by(task.settings.params)

    def ended(self, job: Job) -> None:
        self.progressed(job, job.output.after(self._sent[job]))
        del self._by_key[self._keys.pop(job)], self._sent[job]

    def failed(self, job: Job, error: BaseException) -> None:
        """A step has failed. After a CUDA error or a dead rank, so would every later one."""
        self._post(Breakdown(str(error)))

    def _catch_up(self, core: Core, job: Job) -> None:
        if len((news := core.scheduler.output(job, self._sent[job])).tokens):
            self.progressed(job, news)

    def _unfinished(self, keys: Iterable[int]) -> list[Job]:
        return [self._by_key[key] for key in keys if key in self._by_key]
