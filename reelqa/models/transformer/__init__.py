"""The transformer: the model for a user's own data."""
