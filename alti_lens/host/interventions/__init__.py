"""Runs of a model that we change on purpose: cut short, with sources hidden, or held linear."""
