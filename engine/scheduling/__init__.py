"""Decides what each step computes and where its KV lives. Needs no model and no torch."""
