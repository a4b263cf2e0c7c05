"""Registers verl's rollout back end `rollout`.

verl imports this through an entry point, in every process and whatever back end its user wants. So
the classes are imported only when verl asks for them.
"""

from importlib import import_module

try:
    from verl.workers.rollout import base, replica
except ImportError as error:
    raise ImportError('this module needs verl: pip install "rollout-engine[verl]"') from error

replica.RolloutReplicaRegistry.register(
    "rollout", lambda: import_module(f"{__name__}.replica").Replica
)
base._ROLLOUT_REGISTRY["rollout", "async"] = f"{__name__}.adapter.ServerAdapter"
