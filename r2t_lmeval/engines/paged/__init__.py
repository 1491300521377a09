"""Continuous batching over a paged cache, on the model code of transformers."""
