"""Paged attention, with equal bits in decode and prefill."""
