"""Mixture-of-experts (MoE) routing and grouped GEMMs."""
