from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from rollout.kernels.layout import PAGE, Heads, Spans

MLA = Heads(20, 1, 40, latent=24, scaling=0.1)
SHAPES = [
    (MLA, None),
    *(
        pytest.param(Heads(n, 1, 576, 512, 0.07), None, marks=pytest.mark.gpu)
        for n in (16, 20, 128)
    ),
    (Heads(4, 2, 128), None),
    (Heads(9, 3, 64), None),
    (Heads(8, 2, 128), 100),
    (Heads(7, 1, 24), 520),
    pytest.param(Heads(4, 1, 256), 512, marks=pytest.mark.gpu),
    pytest.param(Heads(16, 2, 512), None, marks=pytest.mark.gpu),
]


def softmax_with_sinks(scores, sinks):
    """Of [heads, queries, keys]."""
    if sinks is None:
        return scores.softmax(2)
    column = sinks.double()[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat((scores, column), 2).softmax(2)[..., :-1]


@dataclass
class Case:
    """One sequence's queries, and its KV on shuffled pages. Unwritten slots hold NaN."""

    target: object
    heads: Heads
    window: int | None
    length: int
    sinks: torch.Tensor | None = None

    def __post_init__(self):
        heads, tiles = self.heads, -(-self.length // PAGE)
        if heads.dim == 512 and self.target.device == "cuda" and self.target.dtype.itemsize == 4:
            pytest.skip("heads this wide need 16 bits")
        self.queries = self.target.randn(self.length, heads.query, heads.dim, scale=2)
        self.kv = self.target.randn(2, self.length, heads.kv, heads.dim, seed=1)
        self.pages = np.random.default_rng(0).permutation(tiles + 2)[:tiles].astype(np.int32)
        self.cache, at = self.target.cache(tiles + 2, heads.kv, heads.dim), np.arange(self.length)
        pools = self.target.keys_of(self.cache), self.cache.values
        if heads.latent:
            self.kv[0], self.cache = self.kv[1], self.cache._replace(keys=pools[1])
        for pool, part in zip(pools, self.kv, strict=True):
            pool[self.pages[at // PAGE], :, at % PAGE] = part.to(pool.dtype)

    def run(self, rows, group=0, pool_pages=1 << 20, horizon=1, step=0, is_live=None, width=1):
        """Returns float32 where the kernel can, as rounding would hide most differences.

        In the second cache group, the pages that a row's window has left are gone. The work is
        planned for `rows`, and done for so many steps later.
        """
        starts, counts = np.array(rows).T
        tables = np.tile(self.pages, (1 + group, len(rows), 1))
        if group:
            first_seen = np.maximum(starts - self.window + 1, 0) // PAGE
            unwritten = np.setdiff1d(np.arange(len(self.pages) + 2), self.pages)[0]
            tables[group, np.arange(len(self.pages)) < first_seen[:, None]] = unwritten
            tables[0] = self.pages[::-1]
        spans, ops = Spans(starts, counts, tables, horizon, width), self.target.ops
        words = ops.workspace_words(self.heads, len(rows), self.length, len(tables), pool_pages)
        workspace = torch.full((words,), -1, dtype=torch.int32, device=self.target.device)
        attend = ops.plan_attention(spans, self.heads, workspace, self.length)
        at = np.concatenate([np.arange(start, start + count) for start, count in rows])
        if horizon > 1:
            at += step
            attend = attend.at(*(self.target.tensor(x, torch.int32) for x in (at, is_live)))
        queries = self.queries[at]
        out = torch.full_like(queries[..., : self.heads.value_dim], torch.nan, dtype=torch.float32)
        attend(queries, self.cache, self.window, out, group, self.sinks)
        return at, out

    def exact(self, at):
        keys, values = self.kv.double().repeat_interleave(self.heads.group, 2)
        scores = torch.einsum("qhd,khd->hqk", self.queries[at].double(), keys)
        distance = torch.as_tensor(at[:, None] - np.arange(self.length), device=scores.device)
        scores[:, (distance < 0) | (distance >= (self.window or self.length))] = -torch.inf
        scores *= self.heads.scaling or self.heads.dim**-0.5
        probs = softmax_with_sinks(scores, self.sinks)
        return torch.einsum("hqk,khd->qhd", probs, values[..., : self.heads.value_dim])


@pytest.mark.parametrize(("heads", "window"), SHAPES)
def test_prefill_and_decode_match_float64(target, heads, window):
    case = Case(target, heads, window, 645)
    at, out = case.run([(0, 1), (511, 1), (640, 1), (644, 1), (643, 1), (0, 3), (625, 20), (9, 1)])
    target.assert_close(out.to(target.dtype), case.exact(at))


@pytest.mark.parametrize(("heads", "window"), SHAPES)
def test_any_split_into_rows_gives_the_same_bits(target, heads, window):
    if target.small:
        pytest.skip("NumPy's products depend on their shape")
    length = 2100 if target.device == "cuda" else 600
    case = Case(target, heads, window, length)
    _, whole = case.run([(0, length)])
    assert whole.isfinite().all()
    cuts = [0, 15, 16, 17, 63, 64, 65, 200, 511, 512, 513, length]
    splits = [
        [(position, 1) for position in range(length)],
        list(zip(cuts, np.diff(cuts), strict=False)),
        [(length - 1, 1)] * 70 + [(100, 300)],
        *([(position, 1)] for position in (0, 63, 64, 511, 512, length - 1)),
    ]
    for rows in splits:
        at, out = case.run(rows)
        assert torch.equal(out, whole[at]), rows[:3]


@pytest.mark.parametrize("window", [None, 700])
def test_rows_that_share_chunks_are_read_together_with_the_same_bits(target, window):
    """The groups share one, two and three chunks, so some have a prefix merged early."""
    case = Case(target, Heads(16, 2, 32), window, 1700)
    ends = [1699 - 2 * k for k in range(8)] + [1100, 1101, 1030, 1023, 1023, 1023, 600, 511, 9]
    at, out = case.run([(end, 1) for end in ends])
    target.assert_close(out.to(target.dtype), case.exact(at))
    if not target.small:
        assert torch.equal(out, case.run([(0, 1700)])[1][at])
        at, crowded = case.run([(end, 1) for end in ends * 40])
        assert torch.equal(crowded, out.repeat(40, 1, 1))


@pytest.mark.gate
@pytest.mark.parametrize("window", [64, 100, 700])
def test_no_page_that_a_window_has_left_is_read(target, window):
    case = Case(target, Heads(16, 2, 32), window, 1700)
    ends = [1699, 1100, 1660, 1023, 1600, 1087, 1088, 1536, 1030, 1023, 600, 511, 9]
    rows = [(end, 1) for end in ends * (1 if target.small else 20)] + [(1500, 70), (763, 3)]
    assert torch.equal(case.run(rows, group=1)[1], case.run(rows)[1])


@pytest.mark.gate
@pytest.mark.parametrize("window", [None, 100])
def test_one_plan_serves_every_step_of_its_horizon(target, window):
    case = Case(target, Heads(16, 2, 32), window, 1700)
    starts = [1636, 1530, 1500, 1023, 1022, 1000, 511, 449, 448, 0] * (1 if target.small else 4)
    is_live = np.arange(len(starts)) != 2
    for step in (0, 1, 63):
        at, out = case.run([(each, 1) for each in starts], horizon=64, step=step, is_live=is_live)
        target.assert_close(out[is_live].to(target.dtype), case.exact(at[is_live]))
        if not target.small:
            assert torch.equal(out[is_live], case.run([(0, 1700)])[1][at[is_live]])


@pytest.mark.gate
@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(9, 3, 64), None), (Heads(8, 2, 128), 100), (Heads(8, 1, 32), None)]
)
def test_drafts_read_a_partly_written_chunk_together(target, heads, window):
    """Three drafts to a token: across a page, a chunk and neither, and with the last two dead."""
    case, rows = Case(target, heads, window, 604), [(at, 1) for at in (595, 505, 57, 3)]
    steps, is_live = np.tile(5 + np.arange(4), 4), np.arange(16) < 14
    at, out = case.run(np.repeat(rows, 4, 0), horizon=9, step=steps, is_live=is_live, width=4)
    target.assert_close(out[is_live].to(target.dtype), case.exact(at[is_live]))
    if not target.small:
        assert torch.equal(out[is_live], case.run([(0, 604)])[1][at[is_live]])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_draft_that_is_not_finite_does_not_reach_the_tokens_before_it(target, value):
    case = Case(target, Heads(4, 2, 128), None, 104)
    drafted = {"horizon": 4, "step": np.arange(4), "is_live": np.ones(4), "width": 4}
    _, clean = case.run([(100, 1)] * 4, **drafted)
    case.cache.values[case.pages[1], :, 102 - PAGE, 77] = value
    _, out = case.run([(100, 1)] * 4, **drafted)
    assert torch.equal(out[:2], clean[:2])
    assert not out[2:, :, 77].isfinite().any()


@pytest.mark.gate
def test_a_workspace_for_a_small_pool_gives_the_same_bits(target):
    """Rows that share their pages have more chunks than the pool, so their prefixes are folded."""
    case = Case(target, Heads(4, 2, 32), None, 2700)
    rows = [(each, 1) for each in (2699, 2600, 2100, 2050, 600)]
    at, out = case.run(rows, pool_pages=8)
    target.assert_close(out.to(target.dtype), case.exact(at))
    if not target.small:
        assert torch.equal(out, case.run(rows)[1])


@pytest.mark.parametrize("pool_pages", [8, 1 << 20])
def test_latent_attention_over_shared_chunks_within_a_horizon(target, pool_pages):
    """Items of several tokens and chunks, one that the step has not reached, and a finished row."""
    case, is_live = Case(target, replace(MLA, query=12), None, 1100), np.arange(6) != 4
    rows = [(each, 1) for each in (1090, 1050, 1023, 1030, 600, 500)]
    at, out = case.run(rows, pool_pages=pool_pages, horizon=20, step=1, is_live=is_live)
    target.assert_close(out[is_live].to(target.dtype), case.exact(at[is_live]))
    if not target.small:
        assert torch.equal(out[is_live], case.run([(500, 600)])[1][at[is_live] - 500])


@pytest.mark.parametrize("window", [None, 128])
def test_sinks_take_their_share_in_decode_and_prefill_alike(target, window):
    heads = Heads(64, 8, 64) if target.device == "cuda" else Heads(4, 2, 16)
    case = Case(target, heads, window, 520, target.randn(heads.query, scale=5))
    at, out = case.run([(0, 1), (519, 1), (0, 3), (510, 10)])
    target.assert_close(out.to(target.dtype), case.exact(at))
    if not target.small:
        assert torch.equal(out, case.run([(0, 520)])[1][at])


def test_a_nan_does_not_reach_an_earlier_page(target):
    case = Case(target, Heads(4, 2, 128), None, 100)
    case.cache.values[case.pages[1], :, 3] = torch.nan
    at, out = case.run([(50, 50)])
    assert out[at < PAGE].isfinite().all()
    assert out[at >= PAGE + 3].isnan().all()


@pytest.mark.gpu
def test_a_pool_of_over_two_billion_elements():
    from tests.kernels.conftest import _target

    target = _target("cuda-bfloat16")
    heads, length = Heads(16, 8, 128), 130
    case, rows = Case(target, heads, None, length), [(129, 1), (0, 129)]
    _, expected = case.run(rows)

    pages = 2**31 // (heads.kv * PAGE * heads.dim) + 8
    case.cache = target.cache(pages, heads.kv, heads.dim)
    case.pages = np.arange(pages - 1, pages - 4, -1, dtype=np.int32)
    at = np.arange(length)
    slots = target.tensor(case.pages[at // PAGE] * PAGE + at % PAGE, torch.int32)
    no_turn = target.tensor([[1.0] * 64 + [0.0] * 64])
    qkv = torch.cat((case.queries, *case.kv), 1).flatten(1)
    target.ops.rotate_and_store(qkv, no_turn, torch.zeros_like(slots), slots, case.cache, None)
    assert torch.equal(case.run(rows)[1], expected)
