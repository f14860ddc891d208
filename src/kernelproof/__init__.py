"""Check low-precision GPU kernels against bit-exact oracles."""
