"""An engine whose jobs run on replicas. Only `cluster` imports Ray."""
