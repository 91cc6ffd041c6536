"""Evaluation outside the training loop: `eval`, `compare`, the final model's test, and the judge of a refresh."""
