"""A tiny chat model, records for it, and each loss in plain PyTorch with every answer run alone."""

import json
import random

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardtrain.training.main import build_trainer

TEMPLATE = (
    "{% if tools %}<t>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
BATCH, RATE = 4, 0.02
_rng = random.Random(0)


def _words():
    return " ".join(_rng.choices(["a", "bc", "def", "gh"], k=_rng.randint(1, 6)))


RECORDS = [
    {"prompt": _words(), "chosen": f"y {_words()}", "rejected": f"n {_words()}", "margin": n % 3 / 2}
    | {"completion": _words(), "label": n % 3 > 0}
    for n in range(3 * BATCH)
]


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def save_model(folder, kind="qwen2", seed=0, auto=transformers.AutoModelForCausalLM, **options):
    vocabulary = ["<pad>", "<s>", "</s>", "<t>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(vocabulary[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 260, "max_position_embeddings": 256}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | options)
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def command(model, data, *more):
    return [
        *("+recipe=dpo", *[f"model.pretrained={model}"] * bool(model), f"data.path={data}"),
        *("data.shuffle=false", "data.val_fraction=0", f"trainer.batch_size={BATCH}", "trainer.device=cpu"),
        *("optimizer=sgd", f"optimizer.lr={RATE}", "optimizer.momentum=0", "clip.max_norm=null"),
        *("lr_schedule=constant", "lr_schedule.warmup_ratio=0", *more),
    ]


def three_steps(request):
    """On each rank: each step's loss, gradient norm and metrics."""
    with build_trainer(request, torch.device("cpu")) as trainer:
        records = []
        while trainer.step < 3:
            records.append(trainer.attempt()[0])
        return [{"loss": r.loss, "norm": r.grad_norm, **r.own_metrics} for r in records if not r.skipped]


class Plain:
    def __init__(self, folder, reference=None, auto=transformers.AutoModelForCausalLM):
        self.model, self.reference = auto.from_pretrained(folder), auto.from_pretrained(reference or folder)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def log_probs(self, model, prompt, answer):
        first = self.tokenizer.encode(f"<s>user\n{prompt}</s>\n<s>assistant\n")
        ids = torch.tensor(first + self.tokenizer.encode(f"{answer}</s>"))
        logits = model(ids[None, :-1]).logits[0].double()
        return -F.cross_entropy(logits, ids[1:], reduction="none")[len(first) - 1 :]

    def ratio(self, prompt, answer):
        ours, theirs = (self.log_probs(m, prompt, answer) for m in (self.model, self.reference))
        return ours - theirs.detach()

    def dpo(self, records, beta=0.1, loss="sigmoid", label_smoothing=0, sft_weight=0):
        losses, rewards, e = [], [], label_smoothing
        for record in records:
            c, r = (self.ratio(record["prompt"], record[name]) for name in ("chosen", "rejected"))
            x = beta * (c.sum() - r.sum())
            by_name = {
                "sigmoid": -F.logsigmoid(x),
                "ipo": (c.mean() - r.mean() - 1 / (2 * beta)) ** 2,
                "hinge": F.relu(1 - x),
                "robust": (-(1 - e) * F.logsigmoid(x) + e * F.logsigmoid(-x)) / (1 - 2 * e),
            }
            losses.append(by_name[loss])
            rewards.append((beta * c.sum(), beta * r.sum()))
        tokens = torch.cat([self.log_probs(self.model, r["prompt"], r["chosen"]) for r in records])
        return torch.stack(losses).mean() - sft_weight * tokens.mean(), _metrics(rewards)

    def _means(self, records):
        names = "chosen", "rejected"
        return [[self.log_probs(self.model, r["prompt"], r[n]).mean() for n in names] for r in records]

    def simpo(self, records, beta=2.0, gamma=0.5):
        rewards = [(beta * c, beta * r) for c, r in self._means(records)]
        return torch.stack([-F.logsigmoid(c - r - gamma) for c, r in rewards]).mean(), _metrics(rewards)

    def orpo(self, records, beta=0.1):
        means = self._means(records)
        losses = [-c - beta * F.logsigmoid(c.exp().logit() - r.exp().logit()) for c, r in means]
        return torch.stack(losses).mean(), _metrics([(beta * c, beta * r) for c, r in means])

    def kto(self, records, beta=0.1, desirable_weight=1, undesirable_weight=1):
        crossed = [self.ratio(r["prompt"], records[n - 1]["completion"]).sum() for n, r in enumerate(records)]
        z = torch.stack(crossed).mean().clamp(min=0).detach()
        q = torch.stack([self.ratio(r["prompt"], r["completion"]).sum() for r in records])
        good = torch.tensor([r["label"] for r in records])
        costs = desirable_weight * (1 - (beta * (q - z)).sigmoid())
        costs = costs.where(good, undesirable_weight * (1 - (beta * (z - q)).sigmoid()))
        chosen, rejected = beta * q[good].mean().item(), beta * q[~good].mean().item()
        rewards = {"chosen_reward": chosen, "rejected_reward": rejected, "reward_margin": chosen - rejected}
        return costs.mean(), rewards | {"kl": z.item()}

    def score(self, prompt, answer):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return self.model(**self.tokenizer.apply_chat_template(messages, return_tensors="pt")).logits[0, 0]

    def reward(self, records):
        rewards = [[self.score(r["prompt"], r[name]) for name in ("chosen", "rejected")] for r in records]
        losses = [
            -F.logsigmoid(c - r - each["margin"]) for (c, r), each in zip(rewards, records, strict=True)
        ]
        return torch.stack(losses).mean(), _metrics(rewards)

    def steps(self, objective, count=3, **settings):
        found, trained = [], [p for p in self.model.parameters() if p.requires_grad]
        for step in range(count):
            loss, metrics = getattr(self, objective)(RECORDS[step % 3 * BATCH :][:BATCH], **settings)
            self.model.zero_grad()
            loss.backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None])
            torch.optim.SGD(trained, lr=RATE).step()
            found.append({"loss": loss.item(), "norm": norm.item(), **metrics})
        return found


def _metrics(rewards):
    chosen, rejected = torch.tensor([[c.item(), r.item()] for c, r in rewards]).T
    found = {"chosen_reward": chosen, "rejected_reward": rejected, "reward_margin": chosen - rejected}
    # At the first step every margin is rounding.
    found |= (
        {"reward_accuracy": (chosen > rejected).double()} if (chosen - rejected).abs().min() > 1e-4 else {}
    )
    return {name: values.mean().item() for name, values in found.items()}


def assert_same_steps(found, expected, about, tolerance=1e-4):
    for ours, plain in zip(found, expected, strict=True):
        for name, value in plain.items():
            assert abs(ours[name] - value) <= tolerance * (abs(value) + 0.2), (about, name, ours, plain)
