"""Tuned implementations of the tensor operations that the equations spend their time in.

The main one scores every pair of tokens for ALTI. Start at `reduction.py`, which chooses among the
plain torch kernel (`reference.py`) and the fused kernels (`cpu/` and `gpu/`).
"""
