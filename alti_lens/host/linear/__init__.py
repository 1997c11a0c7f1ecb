"""The linearised run, from which every gradient of a model comes, and its rules."""
