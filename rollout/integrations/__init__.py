"""Other libraries' trainers, on the engine. Each module needs the extra of its name."""
