"""Where work goes, which transports carry weights, and how memory is split."""

import numpy as np
import pytest

from rollout.pool.broadcast import routes
from rollout.pool.messages import ReplicaInfo
from rollout.pool.options import PoolOptions, engine_options
from rollout.pool.router import Router
from rollout.pool.supervisor import split_memory

PAGE = 4


@pytest.fixture
def router():
    router = Router(PAGE)
    for name in "abc":
        router.add(name, cache_tokens=16 * PAGE)
    return router


def keys(router, tokens, salt=b""):
    return router.keys(np.array(tokens, np.int32), salt)


def place(router, tokens, charge=10, samples=1):
    replica = router.choose(router.load, keys(router, tokens), charge)
    router.remember(replica, keys(router, tokens))
    router.load[replica] += charge * samples
    return replica


def test_work_is_balanced_by_tokens_rather_than_requests(router):
    assert place(router, [0], charge=1000) == "a"
    assert [place(router, [n], charge=100) for n in range(1, 21)] == ["b", "c"] * 10
    assert router.load == dict.fromkeys("abc", 1000)


def test_copies_of_a_prompt_stay_together_until_their_replica_is_far_ahead(router):
    assert [place(router, [1, 2]) for _ in range(17)] == ["a"] * 8 + ["b"] * 8 + ["c"]


def test_a_continuation_goes_where_its_prefix_is(router):
    router.remember("c", keys(router, range(14)))
    router.load.update(a=1000, b=1000, c=1200)
    assert router.choose("abc", keys(router, range(20)), 10) == "c"
    assert router.choose("abc", keys(router, range(20), b"adapter"), 10) == "a"
    assert router.choose("abc", keys(router, [9, *range(1, 20)]), 10) == "a"
    assert router.choose("ab", keys(router, range(20)), 10) == "a"
    router.load["c"] = 1300
    assert router.choose("abc", keys(router, range(20)), 10) == "a"


def test_a_system_prompt_does_not_draw_everything_to_one_replica(router):
    assert [place(router, [7] * PAGE + [n] * 3 * PAGE) for n in range(6)] == [*"abcabc"]
    assert [place(router, [8] * 3 * PAGE + [n], samples=8) for n in range(6)] == [*"abcabc"]


def test_prefixes_are_forgotten_as_a_cache_forgets_them(router):
    router.load["b"] = 1
    router.remember("b", old := keys(router, range(8 * PAGE)))
    router.remember("b", new := keys(router, range(100, 100 + 12 * PAGE)))
    assert router.choose("abc", old[:4], 10) == "b"
    router.remember("b", keys(router, range(200, 200 + 4 * PAGE)))
    assert [router.choose("abc", each, 10) for each in (old[:4], new)] == ["a", "b"]
    router.forget()
    assert router.choose("abc", new, 10) == "a"


@pytest.mark.parametrize(
    ("gpus", "own", "asked", "wanted"),
    [
        ([None, None], None, "auto", [("gloo", "01")]),
        ([None, None], "x", "auto", [("gloo", "01")]),
        ("xy", None, "auto", [("gloo", "01")]),
        ("xx", "x", "auto", [("ipc", "01")]),
        ("yzw", "x", "auto", [("nccl", "012")]),
        ("xyz", "x", "auto", [("ipc", "0"), ("nccl", "12")]),
        ("yyzz", "x", "auto", [("nccl", "02"), ("nccl", "13")]),
        ("xy", "x", "gloo", [("gloo", "01")]),
    ],
)
def test_the_transport_follows_from_where_the_replicas_are(gpus, own, asked, wanted):
    infos = [ReplicaInfo(str(n), gpu, "", 0, 0) for n, gpu in enumerate(gpus)]
    assert [(how, "".join(to)) for how, to in routes(infos, own, asked)] == wanted


@pytest.mark.parametrize(
    ("given", "asked", "in_cluster", "wanted"),
    [
        ({}, None, True, 1),
        ({}, None, False, 0),
        ({"device": "cpu"}, None, True, 0),
        ({"device": "cuda", "tensor_parallel": 4}, None, False, 4),
        ({}, 0.5, False, 0.5),
    ],
)
def test_the_gpus_that_a_replica_asks_for(given, asked, in_cluster, wanted):
    options = PoolOptions(2, asked, 0, None, None, "auto", 10, engine_options({}) | given)
    assert options.gpus(cluster_has_any=in_cluster) == wanted


def test_replicas_on_one_gpu_split_its_share():
    assert split_memory(0.5, [("x", 800), ("y", 800), ("x", 800)]) == [200, 0.5, 200]
