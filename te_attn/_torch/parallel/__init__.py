"""Context parallelism: attention over sequences that are split among processes."""
