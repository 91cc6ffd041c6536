"""The data stage: list, read, clean, deduplicate, train a tokenizer, pack."""
