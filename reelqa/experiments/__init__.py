"""Sweeps of runs, and reports that compare runs."""
