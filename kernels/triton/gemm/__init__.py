"""Matrix products whose bits depend on no tiling: there is no split-K."""
