"""Find how a model of any family is wired, by watching it run on a few tokens."""
