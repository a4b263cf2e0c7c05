"""Runs a plan on the device: memory, the KV pool, step inputs and CUDA graphs."""
