"""The methods, by subject. `registry.py` lists them all."""
