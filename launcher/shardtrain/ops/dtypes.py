"""The dtypes that the kernels take."""

import torch

# kernels/common.h has the same codes.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
