"""The quadratic step of ALTI, behind one signature."""
