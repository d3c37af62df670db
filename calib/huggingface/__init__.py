"""Hugging Face models: their graphs, the feeds for those, and generating with them."""
