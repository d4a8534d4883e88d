"""The kernels of row programs: C++ and Triton from one schedule, and ATen for anything else."""
