"""Reports the toolchain that built it, and exercises that toolchain.

`gpu_capability`, `cuda_axpy` and `cuda_axpy_bf16` exist only in a build with CUDA.
"""

from ._core import *  # noqa: F403
