"""Records train as if each ran alone, on every layout, and little but their tokens is computed."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models.hf.tiny import save_tiny
from shardtrain import Objective, Plan
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.training.main import build_trainer
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import plain_model, request_for, train_here

SEQ_LEN, END, STEPS, CPU = 24, 255, 3, torch.device("cpu")
BUILT_IN = "model.num_layers=4 model.num_heads=4 model.width=16 model.context_length=24"
LLAMA = f"model=llama {BUILT_IN} model.num_kv_heads=2"
OWN = "model=custom model._target_=training.test_records.Recurrent data.pad=false"
DRAWS = random.Random(0)
RECORDS = [
    tuple("".join(DRAWS.choices("abcdef", k=DRAWS.randint(1, most))) for most in (3, 19 if n % 7 else 2))
    for n in range(150)
]


class Mixer(nn.Linear):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).cumsum(0).tanh()


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))


class Recurrent(nn.Module):
    """It cannot keep documents apart, and its positions come first between its last two blocks."""

    def __init__(self):
        super().__init__()
        self.embed, self.mixer, self.head = nn.Embedding(256, 8), Mixer(8, 8), Head(8, 256)

    def forward(self, input_ids):
        return self.head(self.mixer(self.embed(input_ids)))

    def plan(self):
        return Plan(["embed", "mixer", "head"])

    def initial_distribution(self, name):
        return 0.0, 0.3


class ByRows(Objective):
    def score(self, logits, batch, count):
        assert logits.size(1) == SEQ_LEN
        return self.cross_entropy(logits, batch["targets"]), {}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in RECORDS))
    base = (
        f"data.path={path} data.val_path={path} data.prompt_field=q data.completion_field=a "
        "data.val_split=tail "
        f"data.tokenizer=bytes data.seq_len={SEQ_LEN} data.shuffle=false trainer.batch_size=16 "
        "trainer.device=cpu trainer.eval_samples=19 optimizer=sgd optimizer.lr=0.3 lr_schedule=constant "
        "clip.max_norm=null"
    )
    return lambda overrides: request_for(f"{base} {overrides}".split())


def samples(pack):
    """Each is a list of records, and a record is its tokens and the length of its prompt."""
    found = []
    for q, a in RECORDS:
        record = [*(q + a).encode(), END], len(q)
        if not (pack and found and sum(len(r[0]) for r in [*found[-1], record]) <= SEQ_LEN + 1):
            found.append([])
        found[-1].append(record)
    return found


def loss_alone(model, some):
    losses = []
    for tokens, prompt in (record for sample in some for record in sample):
        output = model(torch.tensor([tokens[:-1]]))
        logits = getattr(output, "logits", output)[0, prompt - 1 :]
        losses.append(F.cross_entropy(logits, torch.tensor(tokens[prompt:]), reduction="none"))
    return torch.cat(losses).mean()


def train_alone(model, pack):
    """The losses, the gradient norms and the validation loss of plain SGD."""
    data, optimizer, losses, norms = samples(pack), torch.optim.SGD(model.parameters(), lr=0.3), [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_alone(model, data[16 * step : 16 * step + 16])).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        optimizer.step()
    return losses, norms, loss_alone(model, [data[n * len(data) // 19] for n in range(19)]).item()


def assert_same(result, expected, name=""):
    (records, val_loss, _), (losses, norms, expected_val_loss) = result, expected
    assert [record.loss for record in records] == pytest.approx(losses, rel=1e-5), name
    assert [record.grad_norm for record in records] == pytest.approx(norms, rel=1e-4), name
    assert val_loss == pytest.approx(expected_val_loss, rel=1e-5), name


def check_layouts(ask, model, layouts, pack, plain=None, ranks=2):
    requests = [ask(f"{model} {layout}") for layout in layouts]
    expected = train_alone(plain or plain_model(requests[0]), pack)
    for results in on_ranks(ranks, lambda: [train_here(request, STEPS) for request in requests]):
        for layout, result in zip(layouts, results, strict=True):
            assert_same(result, expected, layout)


LAYOUTS = [
    "parallel.dp=2 parallel.zero=3 trainer.micro_batch_size=2 trainer.recompute=true",
    "parallel.tp=2 parallel.sequence=true trainer.micro_batch_size=4",
    "parallel.pp=2 trainer.micro_batch_size=1",
    "parallel.pp=2 parallel.schedule=zero_bubble parallel.virtual_stages=2",
]


@pytest.mark.parametrize(("model", "pack"), [(BUILT_IN, True), (LLAMA, False)], ids=["gpt2", "llama"])
def test_every_layout_gives_what_each_record_gives_alone(ask, model, pack):
    check_layouts(ask, f"{model} data.pack={pack}", LAYOUTS, pack)


@pytest.mark.layouts
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero_bubble"])
def test_all_axes_together(ask, schedule):
    layout = "parallel.dp=2 parallel.tp=2 parallel.pp=2 parallel.sequence=true parallel.zero=3"
    check_layouts(ask, f"{LLAMA} data.pack=true", [f"{layout} parallel.schedule={schedule}"], True, ranks=8)


def test_a_transformers_model_with_a_sliding_window(ask, tmp_path):
    options = {
        "sliding_window": 5,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "attention_dropout": 0,
    }
    plain = save_tiny(tmp_path, "qwen2", initializer_range=0.1, **options)
    check_layouts(ask, f"model.pretrained={tmp_path} data.pack=true", LAYOUTS[:3], True, plain)


def test_a_pipeline_follows_when_the_number_of_micro_batches_changes(ask):
    requests = [ask(f"{BUILT_IN} trainer.micro_batch_size=1 parallel.pp={pp}") for pp in (2, 1)]

    def counts():
        with build_trainer(requests[0], CPU) as trainer:
            return [len(trainer.batches.loader.batch(16 * step)) for step in range(5)]

    seen, (records, val_loss, _) = on_ranks(2, lambda: (counts(), train_here(requests[0], 5)))[0]
    assert set(seen) == {8, 16}
    plain, plain_val_loss, _ = train_here(requests[1], 5)
    assert [r.loss for r in records] + [val_loss] == pytest.approx([r.loss for r in plain] + [plain_val_loss])


def test_a_model_that_cannot_isolate_is_not_packed_and_is_padded_little(ask, caplog):
    request = ask(f"{OWN} data.pack=true trainer.micro_batch_size=4")
    with build_trainer(request, CPU) as trainer:
        shapes = [micro.entries["input_ids"].shape for micro in trainer.batches.loader.batch(0)]
    assert "its records are not packed" in caplog.text
    lengths = sorted((len(q + a) for q, a in RECORDS[:16]), reverse=True)
    # Each micro-batch takes the next longest records, as many as fit the tokens of four of the longest kind.
    for rows, length in shapes:
        assert (rows, length) == (min(4 * SEQ_LEN // lengths[0], len(lengths)), lengths[0])
        del lengths[:rows]
    assert not lengths
    layouts = ["parallel.dp=2 parallel.zero=2 trainer.micro_batch_size=2", "parallel.pp=2"]
    check_layouts(ask, f"{OWN} data.pack=true", layouts, False)


def test_an_objective_of_the_users_own_gets_whole_rows_that_are_still_isolated(ask):
    request = ask(f"{LLAMA} data.pack=true objective._target_=training.test_records.ByRows")
    assert_same(train_here(request, STEPS), train_alone(plain_model(request), True))


def test_without_isolation_a_record_sees_those_before_it(ask):
    request = ask(f"{LLAMA} data.pack=true data.isolate=false")
    model, losses = plain_model(request), []
    for sample in samples(True)[:16]:
        tokens = torch.tensor([token for record, _ in sample for token in record])
        counted = torch.cat([torch.arange(len(record)) >= prompt for record, prompt in sample])[1:]
        losses.append(F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")[counted])
    expected = torch.cat(losses).mean().item()
    assert train_here(request, 1)[0][0].loss == pytest.approx(expected, rel=1e-6)
    assert expected != pytest.approx(loss_alone(model, samples(True)[:16]).item(), rel=1e-5)


def test_only_real_tokens_are_computed_unless_padding_is_asked_for(ask):
    def computed(overrides):
        seen = []
        with build_trainer(ask(f"{BUILT_IN} trainer.micro_batch_size=2 {overrides}"), CPU) as trainer:
            # The fused head rehearses once, before the run's first pass.
            trainer.validate(1)
            trainer.model.roots[0].embed.register_forward_pre_hook(lambda _, x: seen.append(x[0].numel()))
            trainer.attempt()
        return seen

    real = sum(len(q + a) for q, a in RECORDS[:16])
    # Two records of one micro-batch share the first letter of their prompts, which is computed once.
    assert sum(sizes := computed("")) == real - 1 and len(sizes) == -(-real // (2 * SEQ_LEN))
    assert computed("data.pad=true") == [2 * SEQ_LEN] * 8


def test_a_model_of_the_users_own_gets_whole_rows_unless_it_is_said_to_take_any_length(ask):
    def lengths(overrides):
        with build_trainer(ask(overrides), CPU) as trainer:
            return {micro.entries["input_ids"].size(1) for micro in trainer.batches.loader.batch(0)}

    assert lengths(f"{OWN} data.pad=null trainer.micro_batch_size=1") == {SEQ_LEN}
    assert min(lengths(f"{OWN} trainer.micro_batch_size=1")) < SEQ_LEN


def test_a_stream_is_isolated_at_the_end_of_text(tmp_path):
    tokens = np.random.default_rng(0).choice([1, 2, 3, 4, END], 400).astype(np.uint16)
    np.save(path := Path(tmp_path, "tokens.npy"), tokens)
    base = (
        "data.val_split=tail "
        f"data.path={path} data.seq_len={SEQ_LEN} data.shuffle=false trainer.batch_size=4 data.isolate=true"
    )
    with pytest.raises(Refusal, match=r"Name the tokenizer that made them as data\.tokenizer"):
        train_here(request_for(f"{base} {BUILT_IN}".split()), 1)
    with pytest.raises(Refusal, match="Recurrent cannot keep the documents"):
        train_here(request_for(f"{base} {OWN} data.tokenizer=bytes".split()), 1)
    request = request_for(f"{base} {BUILT_IN} data.tokenizer=bytes".split())
    model, total = plain_model(request), 0.0
    for window in torch.tensor(tokens.astype(np.int64)).unfold(0, SEQ_LEN + 1, SEQ_LEN)[:4]:
        cuts = ((window[:-2] == END).nonzero()[:, 0] + 1).tolist()
        logits = torch.cat([model(part[None])[0] for part in window[:-1].tensor_split(cuts)])
        total += F.cross_entropy(logits, window[1:]).item() / 4
    assert train_here(request, 1)[0][0].loss == pytest.approx(total, rel=1e-6)


def test_verify_notices_records_that_see_each_other(ask):
    request = ask(f"{LLAMA} data.pack=true")

    def mismatches():
        from shardtrain.core.batches.documents import Documents

        def verified():
            return verify_rank((request, 1), Rank(CPU))[0].mismatches(TOLERANCES["fp32"])

        sound, of = verified(), Documents.of
        Documents.of = lambda positions: of(torch.arange(positions.numel()))
        return sound, verified()

    ((sound, leaking),) = on_ranks(1, mismatches)
    assert not sound and "gradient" in leaking[0]


@pytest.mark.layouts
def test_compiled_blocks_are_not_compiled_again_for_each_length(ask):
    request = ask(f"{LLAMA} trainer.compile=true trainer.micro_batch_size=2")

    def losses():
        with build_trainer(request, CPU) as trainer:
            first = [trainer.attempt()[0].loss for _ in range(2)]
            with torch.compiler.set_stance("fail_on_recompile"):
                return first + [trainer.attempt()[0].loss for _ in range(6)]

    assert on_ranks(1, losses)[0][:STEPS] == pytest.approx(
        train_alone(plain_model(request), False)[0], rel=1e-5
    )
