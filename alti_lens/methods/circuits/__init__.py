"""Methods that score heads and the edges between them."""
