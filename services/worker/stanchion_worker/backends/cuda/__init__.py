"""NVIDIA GPUs, through Triton kernels and CUDA graphs."""
