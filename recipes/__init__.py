"""Training programs that use the public API only. Run one as `python -m recipes.grpo`."""
