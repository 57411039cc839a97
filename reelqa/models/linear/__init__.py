"""The linear probe: ridge regression on pooled rows and bags of words."""
