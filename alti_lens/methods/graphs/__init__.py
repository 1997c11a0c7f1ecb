"""The graph of one prompt, whose nodes are tokens, neurons and features."""
