import json
import shlex
import subprocess
import sys
from textwrap import dedent

import pytest

from shardtrain.cli import plan
from shardtrain.config import parse
from shardtrain.core.errors import Refusal
from shardtrain.core.sizes import parse_size
from shardtrain.launch.gpus import Gpu

LLAMA_70B = (
    "model=llama model.num_layers=80 model.width=8192 model.num_heads=64 model.num_kv_heads=8 "
    "model.mlp_width=28672 model.vocab_size=128256 trainer.precision=bf16 trainer.batch_size=1024"
)
NETS = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, width=32, peeks=False):
            super().__init__()
            print("building")
            self.embed, self.head = nn.Embedding(64, width), nn.Linear(width, 64, bias=False)
            self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
            self.head.weight = self.embed.weight
            self.register_buffer("scale", torch.ones(width))
            self.peeks = peeks

        def forward(self, input_ids):
            x = self.embed(input_ids) * self.scale
            for layer in self.layers:
                x = layer(x).relu()
            return self.head(x * x.max().item() if self.peeks else x)
"""


@pytest.fixture
def ask(capsys):
    def answer(arguments):
        assert plan.main([*shlex.split(arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return answer


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    (tmp_path / "planned_nets.py").write_text(dedent(NETS))
    monkeypatch.syspath_prepend(tmp_path)
    return "model=custom model._target_=planned_nets.Net trainer.device=cpu"


def test_a_70b_llama_on_absent_gpus_has_the_state_of_zeros_formula(ask):
    answer = ask(f"{LLAMA_70B} trainer.device=cuda parallel.dp=1024 parallel.zero=3")
    assert answer["parameters"] == 70_553_706_496
    (stage,) = answer["stages"]
    for kind, width in {"weights": 2, "gradients": 4, "optimizer": 12}.items():
        assert stage["device"][kind] == pytest.approx(width * answer["parameters"] / 1024, rel=0.01)
    # Two gathers of all the 16-bit weights, and a reduction in fp32.
    assert answer["bytes_sent_per_step"] == pytest.approx(8 * answer["parameters"], rel=0.01)
    assert len(answer["peak_memory_bytes"]) == 1024
    assert answer["peak_memory_bytes"][0] == sum(stage["device"].values()) - stage["device"]["runtime"]
    assert "unmeasured" in answer["notes"][0]


def test_a_host_holds_its_ranks_offloaded_state_with_pinned_buffers_in_whole_pages(ask):
    layout = "+recipe=gpt2 trainer.device=cuda parallel.dp=4 trainer.offload=cpu trainer.batch_size=8"
    whole, half = (ask(f"{layout} {flag}") for flag in ("", "--ranks-per-host 2"))
    host, owned = whole["stages"][0]["host"], whole["parameters"] / 4
    assert host["gradients"] % 4096 == host["weights"] % 4096 == 0
    assert (host["weights"], host["gradients"]) == pytest.approx((2 * owned, 4 * owned), rel=0.005)
    assert (whole["ranks_per_host"], half["ranks_per_host"]) == (4, 2)
    assert whole["host_bytes"] - half["host_bytes"] == pytest.approx(2 * sum(host.values()), rel=0.1)
    # Each further pass lands in a staging buffer before the host adds it.
    staging = ask(f"{layout} trainer.micro_batch_size=1")["stages"][0]["host"]["buffers"] - host["buffers"]
    assert staging == host["gradients"]


def test_the_fastest_layout_without_offload_is_always_listed(ask):
    fixed = "parallel.tp=1 parallel.pp=1 parallel.zero=3 data.seq_len=2048 model.context_length=2048"
    layouts = ask(
        f"{LLAMA_70B} {fixed} trainer.batch_size=64 trainer.recompute=true --ranks 64 --memory 80GiB"
    )["layouts"]
    assert any("trainer.offload=cpu" in layout["overrides"] for layout in layouts)
    assert any("trainer.offload=cpu" not in layout["overrides"] for layout in layouts)
    assert {(layout["batch_size"], layout["precision"]) for layout in layouts} == {(64, "bf16")}


@pytest.mark.parametrize(
    ("device", "capabilities", "precision"),
    [
        ("auto", [], "fp32"),
        ("auto", [90], "bf16"),
        ("auto", [80, 75], "fp32"),
        ("cpu", [90], "fp32"),
        ("cuda", [], "bf16"),
    ],
)
def test_automatic_precision_is_bf16_on_gpus_that_have_it(ask, monkeypatch, device, capabilities, precision):
    monkeypatch.setattr(
        parse, "visible_gpus", lambda: [Gpu("", "", number, 13000) for number in capabilities]
    )
    assert ask(f"+recipe=tiny trainer.precision=auto trainer.device={device}")["precision"] == precision


def test_gpus_that_are_only_described_get_their_precision_their_links_and_headroom(ask):
    job = "+recipe=gpt2 model.num_layers=2 trainer.precision=auto trainer.batch_size=64 parallel.pp=1"
    assert ask(f"{job} --memory 1TiB")["precision"] == "bf16"
    (first, *_), (on_pcie, *_) = (
        ask(f"{job} parallel.tp=2 trainer.offload=none {links} --ranks 2 --memory 1TiB")["layouts"]
        for links in ("", "parallel.interconnect=pcie")
    )
    assert first["precision"] == "bf16"
    assert on_pcie["estimated_step_seconds"] > 3 * first["estimated_step_seconds"]
    tight = first["needed_bytes"] // 2**20 + 1
    again = ask(f"{job} parallel.tp=2 trainer.device=cuda --ranks 2 --memory {tight}MiB")["layouts"][0]
    assert again["needed_bytes"] <= 0.9 * tight * 2**20


def test_planning_reads_no_text(ask, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTRAIN_CACHE", str(tmp_path / "cache"))
    sizes = [ask(f"data.tokenizer={name} trainer.device=cpu")["parameters"] for name in ("bpe", "bytes")]
    assert sizes[0] - sizes[1] == (4096 - 256) * 128
    assert not (tmp_path / "cache").exists()


def test_listed_layouts_fit_are_in_order_and_plan_the_same_when_pasted(ask):
    # The recipe's settings must be undone where a layout differs, and the command line's must stay.
    given = "+recipe=gpt2 model.num_layers=4 trainer.recompute=false parallel.tp=2 trainer.device=cuda"
    layouts = ask(f"{given} --ranks 4 --memory 2.5GiB")["layouts"]
    assert len(layouts) > 2
    assert layouts == sorted(layouts, key=lambda layout: layout["estimated_step_seconds"])
    for layout in layouts:
        assert layout["needed_bytes"] <= 2.5 * 2**30 and "parallel.tp=2" in layout["overrides"]
    for layout in layouts[0], layouts[-1]:
        pasted = ask(f"{given} {' '.join(layout['overrides'])} --memory 2.5GiB")
        assert pasted["fits"] and pasted["stages"] == layout["stages"]
    assert not ask(f"{given} parallel.dp=2 parallel.zero=0 --memory 2.5GiB")["fits"]


def test_the_search_finds_expert_ranks_for_a_mixture_and_context_ranks_for_a_long_sample(ask):
    def overrides(arguments):
        sizes = "model=llama model.vocab_size=32000 trainer.device=cuda trainer.precision=bf16 --ranks 8"
        return [layout["overrides"] for layout in ask(f"{sizes} {arguments} --memory 80GiB")["layouts"]]

    mixture = (
        "model.num_layers=8 model.width=4096 model.num_heads=32 model.num_experts=16 trainer.batch_size=8"
    )
    assert "parallel.ep=8" in overrides(f"{mixture} parallel.tp=1 parallel.pp=1")[0]
    long = "model.context_length=65536 data.seq_len=65536 trainer.batch_size=1 parallel.tp=1"
    assert "parallel.cp=8" in overrides(long)[0]


def test_a_batch_too_small_for_the_ranks_grows_only_if_the_user_did_not_choose_it(ask, own_model):
    answer = ask(f"{own_model} trainer.device=auto trainer.recompute=false --ranks 64 --memory 1TiB")
    assert answer["device"] == "cuda"
    assert "trainer.batch_size=64" in answer["layouts"][0]["overrides"] and "changes" in answer["notes"][0]
    with pytest.raises(Refusal, match=r"No layout of 64 ranks.*Try trainer.batch_size=64"):
        ask(f"{own_model} trainer.batch_size=12 --ranks 64 --memory 1TiB")


def test_when_nothing_fits_the_leanest_is_named(ask, own_model):
    with pytest.raises(
        Refusal, match=r"No layout of 2 CPU ranks fits in 1 MiB each. The leanest .*parallel.dp=2"
    ):
        ask(f"{own_model} --ranks 2 --memory 1MiB")


def test_a_users_model_is_planned_without_its_weights(ask, own_model):
    answer = ask(f"{own_model} +model.width=16384 optimizer=sgd optimizer.momentum=0.9")
    assert answer["parameters"] == 64 * 16384 + 2 * 16384**2
    assert answer["stages"][0]["device"]["optimizer"] == 4 * answer["parameters"]
    # The embedding's output, scaled, and each layer's.
    assert answer["stages"][0]["device"]["activations"] > 3 * 1024 * 16384 * 4
    sharded = ask(f"{own_model} +model.width=4096 parallel.dp=256 parallel.zero=3 trainer.batch_size=256")
    assert sharded["stages"][0]["device"]["weights"] < sharded["parameters"] * 4 / 200


def test_what_cannot_be_known_of_a_users_model_is_said(ask, own_model):
    answer = ask(f"{own_model} +model.peeks=true")
    assert not answer["activations_known"] and "lower bounds" in answer["notes"][0]
    assert answer["stages"][0]["device"]["gradients"] == 4 * answer["parameters"]
    assert "data=custom" in ask(f"{own_model} data=custom data._target_=planned_nets.Unused")["notes"][0]
    with pytest.raises(Refusal, match=r"parallel.pp=2 needs to know how Net can be split"):
        ask(f"{own_model} parallel.pp=2")


def test_a_forecast_without_activations_never_fits_and_is_never_recommended(ask, own_model, capsys):
    blind = f"{own_model} +model.peeks=true"
    assert [ask(f"{blind} --memory {size}")["fits"] for size in ("1TiB", "1MiB")] == [None, False]
    plan.main([*blind.split(), "--memory", "1TiB"])
    assert "It fits" not in capsys.readouterr().out
    with pytest.raises(Refusal, match="can be shown to fit, because the model does not run"):
        ask(f"{blind} --ranks 2 --memory 1TiB")


def test_the_table_has_a_row_for_each_stage_and_memory(capsys):
    plan.main(
        ["+recipe=tiny", "parallel.dp=2", "parallel.pp=2", "trainer.offload=disk", "trainer.device=cpu"]
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line[:11].split() for line in lines[3:7]] == [["0-1", "RAM"], ["disk"], ["2-3", "RAM"], ["disk"]]
    assert lines[-1].startswith("Pipeline bubble")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 0", "--ranks must be a whole number from 1"),
        ("--ranks 1000000", "--ranks must be a whole number from 1"),
        ("parallel.dp=1000000", "a plan can have"),
        ("--ranks 8 trainer.device=cuda", "Add --memory"),
        ("--ranks 8 --memory 1GiB parallel.tp=3", "must be 8"),
        *((f"--memory={size}", "with its unit") for size in ("80", "0GiB", "-1GiB", "nanGiB", "lots")),
    ],
)
def test_bad_flags_are_refused(ask, arguments, message):
    with pytest.raises(Refusal, match=message):
        ask(arguments)


def test_sizes_are_read_as_people_write_them():
    written = ["80GiB", "80 gib", "80G", "80Gi", "80GB", "0.5TiB", "512MiB"]
    assert [parse_size(size, "") for size in written] == [*[80 * 2**30] * 4, 80 * 10**9, 2**39, 2**29]


def test_a_refusal_does_not_wait_for_torch():
    code = "import sys, shardtrain.cli.plan, shardtrain.cli.job; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
