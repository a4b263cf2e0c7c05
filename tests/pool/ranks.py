"""A rank of a sharded trainer, of which the first has the pool."""

from unittest.mock import patch

import torch.distributed as dist

from rollout import EngineStateError, WeightSender
from tests.pool.replicas import ThreadCluster, open_pool
from tests.tiny import probe
from tests.weights.actors import Rank


class PoolRank(Rank):
    def train(self):
        first, second = self._wrap("fsdp2", 0), self._wrap("fsdp2", 1)
        if dist.get_rank() > 0:
            return [WeightSender([], transport="gloo").send(m) for m in (first, second, second)]
        with patch("rollout.pool.assembly.Cluster", ThreadCluster), open_pool(first, 2) as pool:
            results = [probe(pool)]
            pool.sleep()
            try:
                pool.update_weights(second)
            except EngineStateError:
                results.append("refused")
            pool.wake()
            pool.update_weights(second)
            return [*results, probe(pool)]
