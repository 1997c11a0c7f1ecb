"""Explain a data set: read it, cut it into shards, and write each so that a run can resume."""
