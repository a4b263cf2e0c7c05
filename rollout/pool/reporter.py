"""A replica's jobs: makes them from the pool's work, and reports their output piece by piece."""

from collections.abc import Callable, Iterable

from rollout.chat.template import ChatOptions
from rollout.engine.core import Core
from rollout.engine.extras import Extras
from rollout.engine.scheduling.sequence import Output
from rollout.engine.task import Job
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
            if isinstance(each, Scoring):
                (job,) = self._jobs.scorings(
                    [each.prompt], [each.given], each.params, ChatOptions(), self
                )
                job.task.blocks = False  # It waits out a broken transfer, which the pool mends.
            else:
                if (group := (id(each.prompt), id(each.params))) not in orders:
                    (orders[group],) = self._jobs.orders([each.prompt], each.params, ChatOptions())
                order = orders[group]
                job = self._jobs.sample(order, each.seed, each.sample_index, self, blocks=False)
                job.max_tokens, job.output = each.max_tokens, each.output
                job.task.streamed = len(each.output.tokens) if each.is_followed else None
            jobs[each.key] = job
        return jobs

    def add(self, core: Core, jobs: dict[int, Job]) -> None:
        for key, job in jobs.items():
            self._by_key[key], self._keys[job], self._sent[job] = job, key, len(job.output.tokens)
        core.add(jobs.values())

    def abort(self, core: Core, keys: list[int]) -> None:
        core.batcher.abort(self._unfinished(keys))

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
        if len((news := core.batcher.scheduler.output(job, self._sent[job])).tokens):
            self.progressed(job, news)

    def _unfinished(self, keys: Iterable[int]) -> list[Job]:
        return [self._by_key[key] for key in keys if key in self._by_key]
