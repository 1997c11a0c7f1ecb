"""Results to pictures and tables. `panels` says what to show; the other modules draw it."""
