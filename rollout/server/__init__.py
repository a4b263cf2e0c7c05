"""The HTTP routes of `rollout serve`. They are public, but these modules are not."""
