"""The recipe schema, and the bundled recipes."""
