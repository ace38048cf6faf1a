import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        cause = "torch sees no CUDA device" if torch.version.cuda else "this torch was built without CUDA"
        pytest.skip(f"no GPU: {cause}")
    return torch.device("cuda", 0)
