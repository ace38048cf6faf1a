"""The real command trains, saves and resumes on simulated GPUs, and gets what one CPU rank gets unbroken."""

import pytest

from simulated_gpu.jobs import STEPS, assert_same_training
from support.runs import TOLERANCES, request_for, train_plainly, write_tokens
from training.test_layouts import EVERYTHING, case_id, covering_all_pairs, overrides_for

wide = pytest.mark.simulated_gpu
DP = "parallel.dp=2 trainer.micro_batch_size=2"
PP = "parallel.pp=2 trainer.micro_batch_size=2"
LAYOUTS = {
    **{f"zero{zero}-one_rank": f"parallel.zero={zero}" for zero in (0, 3)},
    **{
        f"zero{zero}-offload_{offload}": f"{DP} parallel.zero={zero} trainer.offload={offload}"
        for zero in range(4)
        for offload in ("none", "cpu", "disk")
    },
    "offload_params": f"{DP} parallel.zero=3 trainer.offload=cpu trainer.offload_params=true",
    "offload_params-disk": f"{DP} parallel.zero=3 trainer.offload=disk trainer.offload_params=true",
    "offload_params-one_rank": "parallel.zero=3 trainer.offload=cpu trainer.offload_params=true",
    "recompute": f"{DP} parallel.zero=3 trainer.recompute=true",
    "three_ranks": "parallel.dp=3 parallel.zero=3",
    "replicas": "parallel.dp=4 parallel.replicas=2 trainer.offload=cpu",
    "cp": "parallel.cp=2 parallel.zero=3 trainer.recompute=true",
    "tp": "parallel.tp=2",
    "tp-sequence": "parallel.tp=2 parallel.sequence=true",
    **{name: f"{PP} parallel.schedule={name}" for name in ("1f1b", "interleaved", "zero_bubble")},
    "every_axis": f"{DP} {PP} parallel.tp=2 parallel.sequence=true parallel.zero=3 "
    "parallel.schedule=zero_bubble trainer.offload=cpu",
}
IN_16_BITS = (
    "zero1-offload_none",
    "zero2-offload_disk",
    "zero3-offload_none",
    "offload_params",
    "tp-sequence",
    "1f1b",
    "cp",
)


def check(gpu, cpu, layout, precision, both=""):
    both += f" trainer.precision={precision}"
    run = gpu.train_with_a_resume(f"{layout} {both}")
    assert "cuda" in run.summary["kernels"]
    assert_same_training(run, cpu.trained(both), precision)
    return run


@pytest.mark.parametrize("dp", [1, 2])
def test_main_job(gpu, cpu, dp):
    run = check(gpu, cpu, f"trainer.offload=cpu parallel.dp={dp}", "fp16")
    assert run.summary["world_size"] == dp


@wide
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(gpu, cpu, name):
    check(gpu, cpu, LAYOUTS[name], "fp32", "trainer.batch_size=12" if name == "three_ranks" else "")


@wide
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", IN_16_BITS)
def test_precision(gpu, cpu, name, precision):
    check(gpu, cpu, LAYOUTS[name], precision)


@wide
@pytest.mark.parametrize(
    "both",
    [
        "model=llama model.num_kv_heads=1",
        "model.dropout=0.1 trainer.recompute=true",
        "optimizer=lamb optimizer.lr=0.3 lookahead.k=3 lookahead.alpha=0.9 clip.value=0.05",
        "optimizer=adafactor optimizer.lr=0.3",
    ],
)
def test_other_models_and_optimizers(gpu, cpu, both):
    check(gpu, cpu, "parallel.dp=2 parallel.zero=3", "fp32", both)


@wide
@pytest.mark.parametrize(
    "layout",
    [
        f"{DP} parallel.zero=3 trainer.recompute=true",
        "parallel.dp=2 parallel.cp=2 parallel.zero=2 trainer.offload=cpu",
        f"{PP} parallel.cp=2 parallel.zero=1 parallel.schedule=zero_bubble",
        f"{DP} parallel.tp=2 parallel.zero=0",
    ],
)
def test_experts_with_dropout_and_the_balance_loss(gpu, cpu, layout):
    mixture = "model=llama model.num_experts=4 model.router_loss=0.5 model.dropout=0.1"
    check(gpu, cpu, f"parallel.ep=2 {layout}", "fp32", mixture)


@wide
def test_a_deterministic_run_resumes_bit_for_bit(gpu):
    overrides = f"{DP} parallel.zero=3 trainer.deterministic=true model.dropout=0.1"
    resumed, unbroken = gpu.train_with_a_resume(overrides), gpu.train(overrides)
    for key in "loss", "grad_norm", "val_loss":
        assert resumed.curve(key)[-1] == unbroken.curve(key)[-1]


@wide
def test_automatic_precision_is_bf16(gpu):
    assert "bf16 on Simulated GPU" in gpu.train("trainer.precision=auto trainer.steps=1").output


@wide
def test_lora(gpu, cpu):
    check(
        gpu,
        cpu,
        f"{DP} parallel.zero=3 trainer.offload=cpu",
        "bf16",
        "lora.rank=4 param_groups=[{match:embed.*,frozen:false}]",
    )


@wide
@pytest.mark.parametrize(
    "layout", [f"{DP} parallel.zero=3 trainer.offload=cpu trainer.offload_params=true", "parallel.tp=2"]
)
def test_qlora(gpu, cpu, layout):
    qlora = "lora.rank=4 model.quantize=nf4 param_groups=[{match:embed.*,frozen:false}]"
    check(gpu, cpu, layout, "fp32", f"model=llama model.num_experts=2 model.tie_embeddings=true {qlora}")


@wide
@pytest.mark.parametrize("case", covering_all_pairs(6, EVERYTHING | {"parallel.dp": 1}), ids=case_id)
def test_pairs_of_options(gpu, tmp_path, case):
    overrides = [*overrides_for(case, write_tokens(tmp_path)), f"trainer.steps={STEPS}"]
    run, (losses, norms) = (
        gpu.train_exactly(overrides),
        zip(*train_plainly(request_for(overrides), STEPS)[0], strict=True),
    )
    for_loss, for_norm = TOLERANCES[case["trainer.precision"]]
    assert run.curve("loss") == pytest.approx(losses, rel=for_loss)
    assert run.curve("grad_norm") == pytest.approx(norms, rel=for_norm)
