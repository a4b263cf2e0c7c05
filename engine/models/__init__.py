"""The forward pass of each model family, on the back end's operations."""
