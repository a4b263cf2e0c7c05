"""The gated delta net and Mamba2: a convolution, the recurrence, and a gated norm."""
