"""What needs both extraction and training: the demo, and asking about a clip."""
