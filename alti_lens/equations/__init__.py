"""Tensor maths on steps. Nothing here knows a model."""
