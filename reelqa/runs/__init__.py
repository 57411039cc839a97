"""A run's options, record, identity and results. Nothing here imports torch."""
