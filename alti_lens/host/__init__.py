"""Everything that touches a model: loading it, running it, and reading or editing its activations.

No other part of the package imports TransformerLens or transformers.
"""
