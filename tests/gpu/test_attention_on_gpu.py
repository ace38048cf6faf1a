"""torch's variable-length kernels, as documents and context parallelism call them, against float64."""

import pytest
import torch

from shardtrain.core.batches.batch import to_device
from shardtrain.core.batches.documents import Documents
from shardtrain.models.document_attention import attend_within

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("earlier", [0, 201])
def test_documents_of_which_the_first_may_have_begun_earlier(gpu, dtype, tolerance, window, earlier):
    torch.manual_seed(0)
    lengths = torch.tensor([earlier + 150, 1, 77])
    positions = torch.cat(list(map(torch.arange, lengths)))
    ids, places = torch.arange(3).repeat_interleave(lengths), torch.arange(len(positions))
    ages = places[:, None] - places
    seen = ((ids[:, None] == ids) & (ages >= 0) & (ages < (window or len(places))))[earlier:]
    shapes = (4, len(seen)), (2, len(places)), (2, len(places)), (4, len(seen))
    q, k, v, grad = (torch.randn(1, *shape, 64).to(dtype).double().requires_grad_() for shape in shapes)
    weights = (q @ k.repeat_interleave(2, 1).mT / 8).masked_fill(~seen, -torch.inf).softmax(-1)
    expected = weights @ v.repeat_interleave(2, 1)
    expected.backward(grad)

    ours = [x.detach().to(gpu, dtype).requires_grad_() for x in (q, k, v)]
    documents = to_device(Documents.of(positions[earlier:]), gpu, dtype)
    found = attend_within(documents, *ours, window=window).transpose(1, 2)
    found.backward(grad.to(gpu, dtype))
    for mine, theirs in zip(
        (found, *(x.grad for x in ours)), (expected, q.grad, k.grad, v.grad), strict=True
    ):
        torch.testing.assert_close(mine.cpu().double(), theirs, atol=tolerance, rtol=tolerance)
