"""What every verb does round its maths."""
