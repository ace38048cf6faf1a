"""`trainer.bitwise` on the CUDA path: NCCL's all-to-all, the fused kernels and offload."""

import pytest

JOB = "trainer.bitwise=true trainer.batch_size=10 trainer.micro_batch_size=2 model.dropout=0.1"
CAME = "optimizer=came lookahead.k=2"


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("both", "layout"),
    [
        ("", "trainer.offload=cpu"),
        ("", "parallel.dp=2"),
        ("", "parallel.dp=3 parallel.zero=3 trainer.offload=cpu trainer.offload_params=true"),
        ("", "parallel.dp=2 parallel.zero=0 parallel.pp=2 parallel.schedule=zero_bubble"),
        (CAME, "parallel.dp=2 trainer.offload=disk"),
    ],
)
def test_the_same_bits_as_one_gpu(gpu, both, layout):
    run, alone = gpu.train(f"{JOB} {both} {layout}"), gpu.trained(f"{JOB} {both}")
    assert "cuda" in run.summary["kernels"]
    for key in "loss", "grad_norm", "grad_checksum", "val_loss":
        assert run.curve(key) == alone.curve(key) != []
    assert run.summary["state_hash"] == alone.summary["state_hash"]
