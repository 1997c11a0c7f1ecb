"""The fused GPU kernels, written in Triton."""
