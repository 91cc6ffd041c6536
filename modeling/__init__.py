"""PyTorch: layers, models, batches, optimizers, parallelism, the loop and decoding."""
