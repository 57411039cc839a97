"""A model's inputs for each question: rows of features, encoded texts, and batches of both."""
