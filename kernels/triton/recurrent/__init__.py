"""The gated delta net: a convolution, the recurrence, and a gated norm."""
