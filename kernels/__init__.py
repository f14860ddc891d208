"""What is tested: torch and Triton kernels. Private; name them with `--kernel`."""
