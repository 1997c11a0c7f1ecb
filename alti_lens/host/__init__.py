"""Models to steps. The only code that imports TransformerLens or transformers."""
