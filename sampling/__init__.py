"""Sampling settings, stop rules, noise keys and logprobs."""
