"""One interface to every way of holding a model."""
