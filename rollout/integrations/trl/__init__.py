"""TRL's online trainers, sampling on the engine and scoring with the sampler's bits."""

try:
    from trl import DistillationConfig, GRPOConfig, RLOOConfig
except ImportError as error:
    raise ImportError('this module needs TRL: pip install "rollout-engine[trl]"') from error

from rollout.integrations.trl.trainers import DistillationTrainer, GRPOTrainer, RLOOTrainer

__all__ = [
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
]
