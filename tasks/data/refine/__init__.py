"""The stages that judge a source's documents against each other: `boilerplate` and `classifier`."""
