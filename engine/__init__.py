"""Scheduling, models, execution and the loop that drives them."""
