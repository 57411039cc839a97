"""Score a predictor on a split."""
