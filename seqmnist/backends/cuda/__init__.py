"""The CUDA back end: scan graphs as generated Triton kernels and PyTorch matmuls.

`scheduler` divides a pass into kernels and matmuls, `codegen` writes each kernel's source, and
`backend` runs them on tensors.
"""
