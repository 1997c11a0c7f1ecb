"""Draw results. `layouts` turns a result into `panels`, and the other modules render those."""
