"""Studies: sweeps and forecasts, which answer a question about a recipe by training many small runs."""
