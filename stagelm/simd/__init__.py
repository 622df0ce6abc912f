"""What CPU kernels are written with: Numba, a vector register as a type, and PyTorch's own threads.

A kernel checks no bounds. The function that launches it must give it tensors of shapes that agree.
"""
