"""What a model is made of: where its blocks keep each term, and how to read their weights."""
