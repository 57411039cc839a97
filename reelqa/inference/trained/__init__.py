"""Load a trained model, build its inputs and predict with it."""
