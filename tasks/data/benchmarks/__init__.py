"""Benchmarks in the data stage: reading their questions, and finding those in the training text."""
