"""One run of a model, as checked steps."""
