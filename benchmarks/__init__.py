"""The benchmark. `rollout bench` runs `suite`, and the other programs run as modules."""
