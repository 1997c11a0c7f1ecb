"""Capture one run of a model as steps of the residual stream, and check that they add up."""
