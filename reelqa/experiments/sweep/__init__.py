"""Train a grid of runs: its axes, the distinct runs that they give, and their execution."""
