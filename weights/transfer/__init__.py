"""Weight updates between processes: the control channel, and its two ends."""
