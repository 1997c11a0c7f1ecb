"""ALTI and the methods that are built on its matrices."""
