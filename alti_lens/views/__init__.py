"""Pictures. `panels` is what a result says it shows; the other modules draw that."""
