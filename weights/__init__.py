"""Weight names and storage, sources, the update transaction and transfer between processes."""
