"""Tensor parallelism: rank 0 runs the engine, and the others repeat its forward passes."""
