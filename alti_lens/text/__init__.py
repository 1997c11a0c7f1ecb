"""Convert text to tokens and back. Nothing in this package runs a model."""
