"""Methods that give one score for each input token."""
