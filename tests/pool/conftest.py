import pytest

from tests.pool.replicas import ThreadCluster


@pytest.fixture
def threads(monkeypatch):
    """Pools run their replicas as threads, without Ray."""
    monkeypatch.setattr("rollout.pool.assembly.Cluster", ThreadCluster)
    monkeypatch.setattr("rollout.pool.replica._BEAT_SECONDS", 0.02)
    monkeypatch.setattr("rollout.weights.remote.link._FAREWELL_SECONDS", 0.2)
