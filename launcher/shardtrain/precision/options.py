"""The types of the optimizer's options, shared by the config and the library. It does not import torch."""

from typing import Annotated, Literal

from annotated_types import Interval

PRECISIONS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
Precision = Literal["fp16", "bf16", "fp32"]
Offload = Literal["none", "cpu", "disk"]
ClipLimit = Annotated[float, Interval(gt=0)] | None
NormType = Annotated[float, Interval(ge=1)]
