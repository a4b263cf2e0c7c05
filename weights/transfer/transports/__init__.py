"""The ways in which buckets of weights travel from a sender to its engines."""
