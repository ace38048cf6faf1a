"""GRPO and on-policy distillation in plain PyTorch, on given completions, with each run alone."""

import numpy as np
import torch
import transformers

from shardtrain.training.main import build_trainer
from tasks.grpo import rewards
from tasks.preferences import plain
from tasks.preferences.plain import BATCH, RATE

GROUP = 3
# With so many, completions end at all sorts of lengths, and some are cut off.
STOPS = [2, *range(130, 160)]
RECORDS = [
    {"prompt": each["prompt"], "modulus": 2 + n % 3, "number": n} for n, each in enumerate(plain.RECORDS)
]
REWARDS = "objective.rewards=[tasks.grpo.rewards.matches,tasks.grpo.rewards.sometimes]"


def command(folder, *more):
    own = ["+recipe=grpo", REWARDS, f"objective.group_size={GROUP}", "generation.max_tokens=7"]
    return [*own, *plain.command(folder / "model", folder / "data.jsonl")[1:], *more]


def three_steps(request):
    """On each rank: each step's loss, gradient norm and metrics, and the tokens of each batch drawn."""
    steps, batches = [], []
    with build_trainer(request, torch.device("cpu")) as trainer:
        while trainer.step < 3:
            record = trainer.attempt()[0]
            if not batches or batches[-1] is not trainer.models.sampling.latest:
                batches.append(trainer.models.sampling.latest)
            if not record.skipped:
                steps.append({"loss": record.loss, "norm": record.grad_norm, **record.own_metrics})
    return steps, [[(each.prompt_ids, each.completion_ids) for each in batch] for batch in batches]


class Plain:
    def __init__(self, folder, reference="model", temperature=1.0):
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model, self.reference = load(folder / "model"), load(folder / reference).requires_grad_(False)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "model")
        self.temperature = temperature

    def distributions(self, model, prompt, completion):
        logits = model(torch.tensor([prompt + completion[:-1]])).logits[0, len(prompt) - 1 :]
        return (logits.double() / self.temperature).log_softmax(1)

    def log_probs(self, model, batch):
        return torch.cat([self.distributions(model, p, c)[range(len(c)), c] for p, c in batch])

    def rewards(self, number, batch):
        records = [each for each in RECORDS[number * BATCH :][:BATCH] for _ in range(GROUP)]
        for record, (prompt, _) in zip(records, batch, strict=True):
            assert self.tokenizer.decode(prompt) == f"<s>user\n{record['prompt']}</s>\n<s>assistant\n"
        given = {"completion_ids": [c for _, c in batch], "prompts": [each["prompt"] for each in records]}
        first = rewards.matches(**given, modulus=[each["modulus"] for each in records])
        return np.array(first) + [each or 0 for each in rewards.sometimes(**given)]

    def grpo(self, batches, beta=0.0, clip=0.2, iterations=1):
        found = []
        for step in range(3):
            batch = batches[step // iterations]
            scores, lengths = self.rewards(step // iterations, batch), [len(c) for _, c in batch]
            groups = scores.reshape(BATCH, GROUP)
            spreads = groups.std(1, ddof=1, keepdims=True)
            advantages = ((groups - groups.mean(1, keepdims=True)) / (spreads + 1e-4)).repeat(lengths)
            log_probs, advantages = self.log_probs(self.model, batch), torch.tensor(advantages)
            if step % iterations == 0:
                sampled = log_probs.detach()
            ratios, gaps = (log_probs - sampled).exp(), self.log_probs(self.reference, batch) - log_probs
            terms = ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages
            kl = (gaps.exp() - gaps - 1).mean()
            line = self.update(beta * kl - torch.min(*terms).mean())
            line |= {"reward": scores.mean(), "reward_std": scores.std(ddof=1), "length": np.mean(lengths)}
            line |= {
                "no_signal": (spreads == 0).mean(),
                "cut_off": np.mean([c[-1] not in STOPS for _, c in batch]),
            }
            line |= {"kl": kl.item()} if beta else {}
            line |= {"clipped": (terms[1] < terms[0]).double().mean().item()} if iterations > 1 else {}
            found.append(line)
        return found

    def distill(self, batches):
        found = []
        for batch in batches:
            ours, theirs = (
                torch.cat([self.distributions(model, *each) for each in batch])
                for model in (self.model, self.reference)
            )
            line = self.update((theirs.exp() * (theirs - ours)).sum(1).mean())
            found.append(line | {"length": np.mean([len(c) for _, c in batch])})
        return found

    def update(self, loss):
        self.model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.model.parameters()])
        torch.optim.SGD(self.model.parameters(), lr=RATE).step()
        return {"loss": loss.item(), "norm": norm.item()}
