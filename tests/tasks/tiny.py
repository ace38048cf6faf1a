"""Tiny encoders with a real WordPiece tokenizer, labelled files, and transformers' own first step on them."""

import csv
import random

import torch
import transformers

from shardtrain.training.main import build_trainer

GOOD, BAD = ["good", "fine", "great"], ["bad", "poor", "awful"]
WORDS = [*GOOD, *BAD, "the", "film", "was", "very", "a", "plot"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
SEQ_LEN, BATCH = 12, 8
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_DEBERTA = _SIZES | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16}
_DEBERTA |= {"position_buckets": 8, "norm_rel_ebd": "layer_norm", "share_att_key": True}
_DEBERTA |= {"position_biased_input": False}
_IDS = {"bos_token_id": 2, "eos_token_id": 3}
KINDS = {
    "bert": ("bert", _SIZES),
    "roberta": ("roberta", _SIZES | {"type_vocab_size": 1}),
    "distilbert": ("distilbert", {"dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 2}),
    "deberta2": ("deberta-v2", _DEBERTA | {"conv_kernel_size": 3}),
    "deberta3": ("deberta-v2", _DEBERTA),
    "modernbert": (
        "modernbert",
        _SIZES | _IDS | {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3},
    ),
    "gpt2": ("gpt2", _IDS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "pad_token_id": None}),
    "llama": ("llama", _SIZES | _IDS | {"pad_token_id": None}),
}
transformers.logging.disable_progress_bar()


def save_tiny(folder, kind, auto="AutoModelForMaskedLM", **options):
    model_type, sizes = KINDS[kind]
    common = {"vocab_size": 256, "max_position_embeddings": 32, "pad_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **common | sizes | options)
    getattr(transformers, auto).from_config(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def records(count, seed=0):
    """Each is two texts, a class and a number. Some are too long for `SEQ_LEN`."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        label = rng.choice(["pos", "neg"])
        words = [rng.choice(GOOD if label == "pos" else BAD), *rng.choices(WORDS[6:], k=rng.randrange(7))]
        other = " ".join(rng.choices(WORDS, k=rng.randrange(1, 7)))
        rows.append((" ".join(words), other, label, round(rng.uniform(0, 2), 1)))
    return rows


def write_csv(path, rows, header=("text", "other", "label", "score")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def plain_sgd(folder, data):
    return [
        *(f"model.pretrained={folder}", f"data.path={data}", f"data.seq_len={SEQ_LEN}", "data.shuffle=false"),
        *(f"trainer.batch_size={BATCH}", "trainer.micro_batch_size=2", "trainer.device=cpu"),
        *("optimizer=sgd", "optimizer.lr=0.1", "lr_schedule=constant", "clip.max_norm=null"),
    ]


def one_step(request):
    """On each rank: the validation before it, the loss, and each shard with its weights after it."""
    with build_trainer(request, torch.device("cpu")) as trainer:
        validation = trainer.validate(None) if trainer.validation_data else None
        record = next(r for r in (trainer.attempt()[0] for _ in range(20)) if not r.skipped)
        return validation, record.loss, trainer.optimizer.whole_weights()


def assert_same_step(results, model, loss, tolerance=1e-4):
    """`loss` is transformers' own, on the first batch."""
    loss.backward()
    found = {name: weight for _, _, weights in results for name, weight in weights.items()}
    assert found.keys() == dict(model.named_parameters()).keys()
    for _, found_loss, _ in results:
        assert abs(found_loss - loss.item()) <= tolerance * loss.item()
    for name, parameter in model.named_parameters():
        expected = parameter.detach() - 0.1 * (0 if parameter.grad is None else parameter.grad)
        torch.testing.assert_close(found[name], expected, atol=tolerance / 10, rtol=0, msg=name)
