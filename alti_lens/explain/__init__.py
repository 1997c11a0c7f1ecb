"""The verbs: a host's steps, through the methods, into results."""
