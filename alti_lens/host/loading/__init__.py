"""Turn a name or a folder into a model, by the library that owns its format."""
