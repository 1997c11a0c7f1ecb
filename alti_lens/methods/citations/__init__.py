"""Methods that score the sources of an answer."""
