"""A mixture trains as transformers computes it on each record alone, with its balance loss, on any layout."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from models.hf.tiny import edit_config, load, run_in, save_tiny
from shardtrain.cli import export
from shardtrain.core.errors import Refusal
from shardtrain.core.experts import expert_layers
from shardtrain.models.hf.weights import conversion
from shardtrain.run import builders
from shardtrain.training.main import build_trainer
from support.ranks import on_ranks
from support.runs import request_for, train_here
from training.test_records import RECORDS, SEQ_LEN, samples

STEPS, BATCH, LR, CPU = 3, 8, 0.1, torch.device("cpu")
MIXTRAL = {"num_local_experts": 4, "intermediate_size": 16}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "records.jsonl"
    path.write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in RECORDS))
    return (
        f"data.path={path} data.val_path={path} data.prompt_field=q data.completion_field=a "
        "data.val_split=tail "
        f"data.tokenizer=bytes data.seq_len={SEQ_LEN} data.shuffle=false trainer.batch_size={BATCH} "
        f"trainer.device=cpu trainer.eval_samples=3 optimizer=sgd optimizer.lr={LR} lr_schedule=constant "
        "clip.max_norm=null"
    )


def count_tokens(tally, layer, args):
    tally += args[1].flatten().bincount(minlength=len(tally))


def train_alone(model, weight, pack=False):
    """For each step: the loss, the norm, transformers' balance loss and the experts' imbalance."""
    optimizer, rows, counts = torch.optim.SGD(model.parameters(), lr=LR), [], {}
    for name, layer in expert_layers(model).items():
        counts[name] = torch.zeros(layer.num_experts)
        layer.register_forward_pre_hook(partial(count_tokens, counts[name]))
    for step in range(STEPS):
        losses, balance = [], []
        for tally in counts.values():
            tally.zero_()
        for tokens, prompt in (r for sample in samples(pack)[BATCH * step :][:BATCH] for r in sample):
            output = model(torch.tensor([tokens[:-1]]), output_router_logits=bool(weight))
            targets = torch.tensor(tokens[prompt:])
            losses.append(F.cross_entropy(output.logits[0, prompt - 1 :], targets, reduction="none"))
            balance.append(output.aux_loss if weight else torch.zeros(()))
        loss, aux_loss = torch.cat(losses).mean(), torch.stack(balance).mean()
        optimizer.zero_grad()
        (loss + weight * aux_loss).backward()
        grads = [p.grad for p in model.parameters()]
        imbalance = sum(tally.max() / tally.mean() for tally in counts.values()) / len(counts)
        rows.append([x.item() for x in (loss, torch.nn.utils.get_total_norm(grads), aux_loss, imbalance)])
        optimizer.step()
    return rows


def check(common, folder, plain, layouts, weight, *, ranks=2, pack=False):
    requests = [
        request_for(f"{common} model.pretrained={folder} data.pack={pack} {one}".split()) for one in layouts
    ]
    expected = train_alone(plain, weight, pack)
    for results in on_ranks(ranks, lambda: [train_here(request, STEPS) for request in requests]):
        for layout, (records, _, weights) in zip(layouts, results, strict=True):
            for record, (loss, norm, aux_loss, imbalance) in zip(records, expected, strict=True):
                assert record.loss == pytest.approx(loss, rel=1e-5), layout
                assert record.grad_norm == pytest.approx(norm, rel=1e-4), layout
                assert record.own_metrics.get("aux_loss", 0) == pytest.approx(aux_loss, rel=1e-5), layout
                assert record.own_metrics["expert_imbalance"] == pytest.approx(imbalance, rel=1e-5), layout
            for name, found in weights.items():
                torch.testing.assert_close(
                    torch.from_numpy(found), plain.get_parameter(name), atol=2e-5, rtol=0
                )


@pytest.mark.parametrize("pack", [False, True])
def test_the_balance_loss_of_the_checkpoint_on_every_axis(common, tmp_path, pack):
    plain = save_tiny(tmp_path, "mixtral", **MIXTRAL, **BALANCED)
    layouts = [
        "parallel.dp=2 parallel.ep=2 parallel.zero=3 trainer.micro_batch_size=1 trainer.recompute=true",
        "parallel.pp=2 parallel.schedule=zero_bubble",
        "parallel.cp=2 parallel.ep=2",
        "parallel.tp=2 parallel.sequence=true",
        "parallel.dp=2 parallel.zero=2 data.pad=true trainer.offload=cpu",
    ]
    check(common, tmp_path, plain, layouts[2:] if pack else layouts[:3], 0.5, pack=pack)


@pytest.mark.parametrize(
    ("kind", "weight"),
    [pytest.param(kind, 0.3, marks=pytest.mark.families) for kind in ("qwen2_moe", "qwen3_moe", "olmoe")]
    + [("deepseek_v3", 0)],
)
def test_other_families(common, tmp_path, kind, weight):
    save_tiny(tmp_path, kind)
    plain = load(tmp_path)
    for name, buffer in plain.named_buffers():
        if "correction_bias" in name:
            buffer.copy_(torch.tensor([0.2, -0.1, 0, 0.1]))
    plain.save_pretrained(tmp_path)
    layouts = ["parallel.dp=2 parallel.ep=2 parallel.zero=3", "parallel.cp=2"]
    check(common, tmp_path, plain, [f"{one} model.router_loss={weight}" for one in layouts], weight)


def test_experts_and_ranks_that_get_no_token(common, tmp_path):
    """The bias sends every token to expert 3, so three experts and three ranks get none."""
    save_tiny(tmp_path, "deepseek_v3", num_experts_per_tok=1, norm_topk_prob=False)
    plain = load(tmp_path)
    plain.model.layers[1].mlp.gate.e_score_correction_bias[3] = 5
    plain.save_pretrained(tmp_path)
    check(common, tmp_path, plain, ["parallel.dp=4 parallel.ep=4 parallel.zero=3"], 0, ranks=4)


def test_the_setting_beats_the_checkpoint_and_one_line_says_so(common, tmp_path, caplog):
    save_tiny(tmp_path, "mixtral", **MIXTRAL, **BALANCED)

    def first_step(overrides):
        caplog.clear()
        with caplog.at_level("INFO"):
            (record,) = train_here(
                request_for(f"{common} model.pretrained={tmp_path} {overrides}".split()), 1
            )[0]
        return record.grad_norm, "aux_loss" in record.own_metrics, caplog.text

    for overrides, weight in ("model.router_loss=0", 0), ("model.router_loss=2", 2):
        norm, is_logged, said = first_step(overrides)
        assert norm == pytest.approx(train_alone(load(tmp_path), weight)[0][1], rel=1e-4)
        assert is_logged == bool(weight) and ("is on, at weight 2." if weight else "is off") in said
    edit_config(tmp_path, output_router_logits=False)
    assert "balance loss is off" in first_step("")[2]


class Padded:
    def __init__(self, side):
        self.pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randint(250, [3 + index * 7 % 11], generator=torch.Generator().manual_seed(index))

    def collate_fn(self, samples):
        inputs = [sample[:-1] for sample in samples]
        return {
            "input_ids": self.pad(inputs),
            "attention_mask": self.pad(list(map(torch.ones_like, inputs))),
            "targets": self.pad([sample[1:] for sample in samples], padding_value=-100),
        }


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_padding_of_a_users_dataset_changes_neither_balance_nor_dropout(tmp_path, side):
    save_tiny(tmp_path, "mixtral", **MIXTRAL, **BALANCED)
    job = (
        f"model.pretrained={tmp_path} model.dropout=0.2 data=custom data._target_={__name__}.Padded "
        f"+data.side={side} objective=causal_lm trainer.batch_size=4 trainer.device=cpu"
    ).split()
    alone, padded = (
        train_here(request_for([*job, f"trainer.micro_batch_size={n}"]), 1)[0][0] for n in (1, 4)
    )
    assert padded.grad_norm == pytest.approx(alone.grad_norm, rel=1e-4)
    assert padded.own_metrics == pytest.approx(alone.own_metrics, rel=1e-5)


def test_muon_orthogonalizes_the_experts_matrices_and_not_their_biases(common, tmp_path):
    save_tiny(tmp_path, "gpt_oss")
    request = request_for(f"{common} model.pretrained={tmp_path}".replace("=sgd", "=muon").split())
    model = builders.build_model(request)[0]
    chosen = {
        p for g in builders.build_groups(request.config, model) if g["orthogonalize"] for p in g["params"]
    }
    experts = model.model.layers[0].mlp.experts
    assert {name for name, p in experts.named_parameters() if p in chosen} == {"gate_up_proj", "down_proj"}


def test_each_rank_reads_only_its_own_experts(common, tmp_path):
    save_tiny(tmp_path, "mixtral", **MIXTRAL)
    request = request_for(f"{common} model.pretrained={tmp_path} parallel.dp=2 parallel.ep=2".split())

    def experts_read():
        seen, convert = set(), conversion._Group.convert

        def watched(group, model, read, pick):
            def noted(key):
                if not (tensor := read(key)).is_meta:
                    seen.add(int(key.split(".")[-3]))
                return tensor

            return convert(group, model, noted, pick)

        conversion._Group.convert = watched
        with build_trainer(request, CPU):
            return seen

    assert on_ranks(2, experts_read) == [{0, 1}, {2, 3}]


def test_the_export_has_the_original_names(common, tmp_path):
    plain = save_tiny(base := tmp_path / "base", "mixtral", **MIXTRAL, **BALANCED)
    layout = f"model.pretrained={base} parallel.dp=4 parallel.ep=2 parallel.zero=3 trainer.steps={STEPS}"
    run = run_in(tmp_path / "run", *f"{common} {layout}".split())
    export.main([str(run), str(tmp_path / "out")])
    names = [load_file(folder / "model.safetensors").keys() for folder in (tmp_path / "out", base)]
    assert names[0] == names[1] and "model.layers.0.block_sparse_moe.experts.3.w3.weight" in names[0]
    train_alone(plain, 0.5)
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("mixtral", "parallel.ep=2", "does not divide the 3 experts"),
        ("mixtral", "parallel.ep=3 parallel.dp=2", r"must divide that\. Try parallel\.dp=3"),
        ("mixtral", "model.router_loss=-1", "0 or more"),
        ("qwen2", "parallel.ep=2", "this model is neither"),
        ("qwen2", "model.router_loss=0.1", "has none"),
        ("llama", "model.router_loss=0.1", "has none"),
    ],
)
def test_refusals(common, tmp_path, kind, overrides, message):
    save_tiny(tmp_path, kind)
    with pytest.raises(Refusal, match=message):
        request_for(f"{common} model.pretrained={tmp_path} {overrides}".split())
