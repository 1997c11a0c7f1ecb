"""The methods' equations, as tensor operations on traced steps. Nothing here knows a model."""
