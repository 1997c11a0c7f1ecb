"""Pictures. `layouts` turns a result into `panels`, and the other modules draw those."""
