import os

import pytest
import torch

from tests.tiny import fresh_probe, open_engine, tiny_model

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # For the child processes, where TRL runs.
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers have a core each.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some tests need the whole GPU, so with one they all run in turn."""
    return 0 if torch.cuda.is_available() else min(len(os.sched_getaffinity(0)), 4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def w0():
    return tiny_model(0)


@pytest.fixture(scope="session")
def w1():
    return tiny_model(1)


@pytest.fixture(scope="session")
def expected(w0, w1, device):
    """The probe's result on a new engine, for each of the two sets of weights."""
    results = fresh_probe(w0, device), fresh_probe(w1, device)
    assert results[0] != results[1]
    return results


@pytest.fixture
def engine(w0, device):
    with open_engine(w0, device) as engine:
        yield engine


@pytest.fixture
def threads(monkeypatch):
    """Pools run their replicas as threads, without Ray."""
    pytest.importorskip("ray")
    from tests.pool.replicas import ThreadCluster

    monkeypatch.setattr("rollout.pool.assembly.Cluster", ThreadCluster)
    monkeypatch.setattr("rollout.pool.replica._HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr("rollout.weights.transfer.link._SHUTDOWN_SECONDS", 0.2)
