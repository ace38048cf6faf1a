"""shardtrain beside TRL, DeepSpeed and torch's own trainers, in alternating rounds. Prints Markdown."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

from generating import with_shardtrain, with_transformers
from running import GPT2_SMALL, Case, FineTune, run, shardtrain_command, watch

from shardtrain.data.text.vocabularies import bytes_tokenizer

# FSDP2's fp16 needs minutes for a step of GPT-2 small on a CPU.
SMALL = {"num_layers": 4, "num_heads": 4, "width": 256, "context_length": 256, "vocab_size": 4096}
LLAMA = {"num_layers": 8, "num_heads": 12, "width": 768, "context_length": 256, "vocab_size": 16384}
CHARACTERS = {"num_layers": 4, "num_heads": 4, "width": 128, "context_length": 64, "vocab_size": 65}
MIXTRAL = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 512}
MIXTRAL |= {"intermediate_size": 1024, "num_local_experts": 8, "vocab_size": 8192}
LARGE_CASES = {
    "shardtrain ZeRO-2, offload": Case("shardtrain", 2, offload=True),
    "shardtrain ZeRO-2": Case("shardtrain", 2),
    "DDP": Case("ddp"),
    "FSDP2, no reshard": Case("fsdp2", 2, offload=True),
    "DeepSpeed ZeRO-2, offload": Case("deepspeed", 2, offload=True),
    "shardtrain ZeRO-3": Case("shardtrain", 3),
    "FSDP2": Case("fsdp2", 3),
    "DeepSpeed ZeRO-3": Case("deepspeed", 3),
    "shardtrain ZeRO-2, offload, fp16": Case("shardtrain", 2, offload=True, precision="fp16"),
}
SMALL_CASES = {
    "small model: shardtrain fp16": Case("shardtrain", 2, precision="fp16", model=SMALL),
    "small model: FSDP2 fp16": Case("fsdp2", 2, precision="fp16", model=SMALL),
}


def table(head, rows):
    for row in head, ["---"] * len(head), *rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def spread(values, digits):
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def steady_times(results):
    """The first step of a run allocates, so it is left out."""
    return [line["step_seconds"] for result in results for line in result.metrics[1:]]


def peak(results):
    return median(max(result.summary["peak_memory_bytes"]) for result in results)


def in_rounds(cases, flags):
    """The order reverses each round, so that a drift in the machine's speed cancels."""
    results = defaultdict(list)
    pythons = {"deepspeed": flags.deepspeed_python, "trl": flags.trl_python, "release": flags.release_python}
    for number in range(flags.rounds):
        for name in list(cases)[:: -1 if number % 2 else 1]:
            results[name].append(run(cases[name], pythons))
            times = " ".join(f"{seconds:.3g}" for seconds in steady_times(results[name][-1:])[-3:])
            print(f"round {number + 1}, {name}: {times}", file=sys.stderr)
    return results


def compare(flags):
    cases = {
        name: replace(case, steps=flags.steps)
        for name, case in (LARGE_CASES | SMALL_CASES).items()
        if (case.trainer != "deepspeed" or flags.deepspeed_python) and flags.only in name
    }
    results = in_rounds({"matmul": Case("matmul")} | cases, flags)
    rates = [sum(result.summary["flops"]) for result in results.pop("matmul")]

    seconds, rate = {name: median(steady_times(results[name])) for name in cases}, median(rates)
    shares = {name: case.flops / seconds[name] / rate for name, case in cases.items()}
    print(f"Matmul rate of both ranks: {spread([r / 1e9 for r in rates], 0)} GFLOP/s.\n")
    table(
        [
            "Trainer",
            "Step, s (range)",
            "Against torch's matmul rate",
            "Peak a rank, GB",
            "First step after, s",
            "Last loss",
        ],
        [
            [
                name,
                spread(steady_times(runs), 2),
                f"{shares[name]:.0%}",
                f"{peak(runs) / 1e9:.2f}",
                f"{median(result.first_step_after for result in runs):.1f}",
                f"{runs[0].metrics[-1]['loss']:.4f}",
            ]
            for name, runs in results.items()
        ],
    )
    if len(cases) == len(LARGE_CASES | SMALL_CASES):
        ratios(seconds, {name: peak(runs) for name, runs in results.items()})
    else:
        print("Some trainers were left out, so there are no ratios. `make bench` installs DeepSpeed.")


def ratios(seconds, peaks):
    two, _, ddp, fsdp_two, deep_two, three, fsdp_three, deep_three, half = LARGE_CASES
    small, small_peer = SMALL_CASES
    rows = {
        "ZeRO-2 with offload: speed against DeepSpeed": seconds[deep_two] / seconds[two],
        "ZeRO-2 with offload: speed against FSDP2": seconds[fsdp_two] / seconds[two],
        "ZeRO-2 with offload: speed against DDP": seconds[ddp] / seconds[two],
        "ZeRO-2 with offload: memory against DDP": peaks[two] / peaks[ddp],
        "ZeRO-3: speed against the faster peer": min(seconds[fsdp_three], seconds[deep_three])
        / seconds[three],
        "Stage 2: memory against the leanest peer": peaks[two] / min(peaks[fsdp_two], peaks[deep_two]),
        "Stage 3: memory against the leanest peer": peaks[three] / min(peaks[fsdp_three], peaks[deep_three]),
        "fp16: speed against our fp32": seconds[two] / seconds[half],
        "fp16: speed against FSDP2's, small model": seconds[small_peer] / seconds[small],
    }
    table(["Ratio", "Measured"], [[name, f"{value:.2f}"] for name, value in rows.items()])


def side_by_side(cases, flags, times=steady_times):
    """`cases` holds pairs: one of ours, and then its peer."""
    results = in_rounds({name: case for name, case in cases.items() if flags.only in name}, flags)
    rows, peers = [], dict(zip(list(cases)[::2], list(cases)[1::2], strict=True))
    for name, runs in results.items():
        peer, ratios = results.get(peers.get(name)), ["", ""]
        if peer:
            ratios = [f"{median(times(peer)) / median(times(runs)):.2f}", f"{peak(runs) / peak(peer):.2f}"]
        milliseconds, loss = [1e3 * seconds for seconds in times(runs)], runs[0].metrics[-1]["loss"]
        rows.append([name, spread(milliseconds, 1), f"{peak(runs) / 1e9:.2f}", *ratios, f"{loss:.4f}"])
    table(["Trainer", "Step, ms (range)", "Peak, GB", "Speed ratio", "Memory ratio", "Last loss"], rows)


def fine_tune(flags):
    if not flags.trl_python or not flags.gsm8k:
        print("The comparison with TRL needs --trl-python and --gsm8k, so it was left out.\n")
        return
    full = FineTune("shardtrain", str(flags.gsm8k.absolute()), steps=flags.steps)
    lora = replace(full, lora_rank=16)
    cases = {"shardtrain": full, "TRL": replace(full, trainer="trl")}
    cases |= {"shardtrain, LoRA": lora, "TRL with peft, LoRA": replace(lora, trainer="trl")}
    with tempfile.TemporaryDirectory() as folder:
        other = replace(lora, model=as_mistral(full.model, folder))
        cases |= {
            "shardtrain, LoRA on a Mistral": other,
            "TRL, LoRA on a Mistral": replace(other, trainer="trl"),
        }
        # The steps differ in their number of tokens, so each run gives one mean.
        side_by_side(cases, flags, lambda runs: [mean(steady_times([result])) for result in runs])


def as_mistral(name, folder):
    """A Llama's weights under another architecture's name, which shardtrain runs through transformers."""
    from huggingface_hub import snapshot_download

    snapshot_download(name, local_dir=folder, allow_patterns=["*.json", "*.safetensors"])
    config = Path(folder, "config.json")
    renamed = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    config.write_text(json.dumps(json.loads(config.read_text()) | renamed))
    return folder


def reinforcement(flags):
    """Two of GSM8K's questions a step. Each trainer draws its own completions."""
    if not flags.trl_python or not flags.gsm8k:
        print("The comparison with TRL's GRPO needs --trl-python and --gsm8k, so it was left out.\n")
        return
    questions = (json.loads(line)["question"] for line in flags.gsm8k.read_text().splitlines()[:64])
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for question in questions:
            print(json.dumps({"prompt": [{"role": "user", "content": question}]}), file=file, flush=True)
        ours = FineTune("shardtrain", file.name, 16, flags.chat_model, 2, flags.steps, 1e-5, "grpo")
        cases = {"shardtrain's GRPO, LoRA": ours, "TRL's GRPO, LoRA": replace(ours, trainer="trl")}
        side_by_side(cases, flags, lambda runs: [mean(steady_times([result])) for result in runs])


def preferences(flags):
    if not flags.trl_python or not flags.gsm8k:
        print("The comparison with TRL's DPO needs --trl-python and --gsm8k, so it was left out.\n")
        return
    with tempfile.TemporaryDirectory() as folder:
        full = FineTune("shardtrain", f"{folder}/short.jsonl", objective="dpo", model=flags.model, lr=1e-6)
        full = replace(full, batch_size=flags.batch_size, steps=flags.steps)
        lora = replace(full, lora_rank=16, lr=1e-5)
        long = replace(lora, records=f"{folder}/long.jsonl")
        write_pairs(flags.gsm8k, lora, 0)
        write_pairs(flags.gsm8k, long, 3)
        cases = {}
        for name, case in {
            "LoRA, short prompts": lora,
            "LoRA, long prompts": long,
            "all weights": full,
        }.items():
            cases |= {f"shardtrain's DPO, {name}": case, f"TRL's DPO, {name}": replace(case, trainer="trl")}
        # Both score the reference within their first step, so every step counts.
        side_by_side(
            cases, flags, lambda runs: [mean(m["step_seconds"] for m in run.metrics) for run in runs]
        )


def write_pairs(gsm8k, case, prompt_ratio):
    """The rejected answer is the next question's. Other questions lengthen a prompt to the ratio, if any."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    records = list(map(json.loads, gsm8k.read_text().splitlines()))
    with open(case.records, "w") as file:
        for number in range(case.batch_size * case.steps):
            chosen, rejected = (record["answer"] for record in records[number : number + 2])
            prompt = records[number]["question"] + "\n"
            if length := prompt_ratio * len(tokenizer.encode(chosen + rejected)) // 2:
                others = "\n".join(record["question"] for record in records[-20 - number :][:20])
                prompt = tokenizer.decode(tokenizer.encode(f"{others}\n{prompt}")[-length:])
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)


def predictions(flags):
    """Greedy answers to 32 of GSM8K's questions, which are of uneven length."""
    if not flags.gsm8k:
        print("The comparison with transformers' generate needs --gsm8k, so it was left out.\n")
        return
    prompts = [json.loads(line)["question"] for line in flags.gsm8k.read_text().splitlines()[:32]]
    writers = {"shardtrain predict": with_shardtrain, "transformers' batched generate": with_transformers}
    rates, tokens = defaultdict(list), {}
    for number in range(flags.rounds):
        for name in list(writers)[:: -1 if number % 2 else 1]:
            seconds, tokens[name] = writers[name](flags.chat_model, prompts, flags.max_tokens)
            rates[name].append(sum(map(len, tokens[name])) / seconds)
    ours, theirs = (median(rates[name]) for name in writers)
    table(["Generator", "Tokens/s (range)"], [[name, spread(rates[name], 0)] for name in writers])
    same = sum(one == other for one, other in zip(*tokens.values(), strict=True))
    print(f"The speed ratio is {ours / theirs:.2f}, and {same} of 32 answers have the same tokens.\n")


def other_layouts(flags):
    tensor = Case("shardtrain", family="llama", model=LLAMA, axis="tp", steps=flags.steps)
    pipeline = replace(tensor, axis="pp", passes=4)
    characters = Case("shardtrain", model=CHARACTERS, batch_size=12, seq_len=64, ranks=1, steps=100)
    cases = {
        "shardtrain, tp 2": tensor,
        "torch's tensor parallelism": replace(tensor, trainer="torch"),
        "shardtrain, pp 2": pipeline,
        "torch's pipelining": replace(pipeline, trainer="torch"),
        "shardtrain, shakespeare_char's model": characters,
        "Plain loop, shakespeare_char's model": replace(characters, trainer="plain"),
    }
    side_by_side(cases, flags)


def experts(flags):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        transformers.set_seed(0)
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**MIXTRAL)).save_pretrained(folder)
        ours = Case("shardtrain", 2, model=MIXTRAL, pretrained=folder, batch_size=8, steps=2 * flags.steps)
        cases = {
            "shardtrain, dp 2, ep 2": replace(ours, overrides=("parallel.ep=2",)),
            "FSDP2 on transformers' Mixtral": replace(ours, trainer="fsdp2"),
        }
        side_by_side(cases, flags)


def dropout(flags):
    if not flags.release_python:
        print("Dropout is compared with another version, whose python is given with --release-python.\n")
        return
    ours = Case("shardtrain", model=SMALL | {"dropout": 0.1}, batch_size=8, ranks=1, steps=4 * flags.steps)
    side_by_side({"shardtrain, dropout 0.1": ours, "Other version": replace(ours, trainer="release")}, flags)


def vocabulary(flags):
    """The peak of a model that is little but a head of 150,000 tokens, less its peak on 16 tokens."""
    model = CHARACTERS | {"num_layers": 1, "context_length": 256, "vocab_size": 150_000}
    many = Case("shardtrain", model=model, batch_size=16, ranks=1, steps=2)
    extra = peak([run(many, {})]) - peak([run(replace(many, batch_size=1, seq_len=16), {})])
    logits = 4 * many.batch_size * many.seq_len * model["vocab_size"]
    print(f"4,096 tokens a pass add {extra / 1e6:,.0f} MB, which is {extra / logits:.3f} of their logits.\n")


def distillation(flags):
    """What a teacher of its own size adds to the peak of such a model, the teacher's weights included."""
    import transformers

    sizes = {"vocab_size": 150_000, "n_layer": 1, "n_head": 4, "n_embd": 128, "n_positions": 256}
    with tempfile.TemporaryDirectory() as folder:
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder)
        bytes_tokenizer().save(folder)
        alone = Case("shardtrain", model=sizes, pretrained=folder, batch_size=16, ranks=1, steps=2)
        distils = "objective=distill", f"objective.teacher={folder}", "objective.beta=0.5"
        without, taught = (run(case, {}) for case in (alone, replace(alone, overrides=distils)))
    extra, logits = (
        peak([taught]) - peak([without]),
        4 * alone.batch_size * alone.seq_len * sizes["vocab_size"],
    )
    print(f"Distillation adds {extra / 1e6:,.0f} MB, which is {extra / logits:.3f} of one model's logits.")
    print("A step takes {:.1f} s, and {:.1f} s with no teacher.\n".format(*steady_times([taught, without])))


def startup(flags):
    times = []
    for _ in range(flags.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            command = shardtrain_command(folder, ["+recipe=tiny", "parallel.dp=2", "trainer.steps=10"])
            times.append(watch([(command, {})], Path(folder)).first_step_after)
    # The first run fills the caches.
    print(f"+recipe=tiny on two ranks: first step after {spread(times[1:], 1)} s.\n")


def growth(flags):
    rows = []
    for layers, steps in (4, 10), (40, 10), (4, 100):
        model = GPT2_SMALL | SMALL | {"num_layers": layers}
        results = [run(Case("shardtrain", 2, offload=True, model=model, seq_len=128, steps=steps), {})]
        times = median(steady_times(results)), results[0].first_step_after
        rows.append(
            [str(layers), str(steps), f"{times[0]:.3f}", f"{times[1]:.1f}", f"{peak(results) / 1e9:.2f}"]
        )
    table(["Layers", "Steps", "Step, s", "First step after, s", "Peak a rank, GB"], rows)


if __name__ == "__main__":
    parts = {"finetune": fine_tune, "compare": compare, "layouts": other_layouts}
    parts |= {"experts": experts, "dropout": dropout, "vocabulary": vocabulary}
    parts |= {"preferences": preferences, "distillation": distillation, "startup": startup, "growth": growth}
    parts |= {"predict": predictions, "grpo": reinforcement}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="run just this one")
    parser.add_argument("--only", default="", help="compare just the trainers with this in their names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=FineTune.batch_size, help="DPO's pairs in a step")
    parser.add_argument("--model", default=FineTune.model, help="the model that DPO trains")
    parser.add_argument(
        "--chat-model",
        default=f"{FineTune.model}-Instruct",
        help="the model that predicts, and that GRPO trains",
    )
    parser.add_argument("--max-tokens", type=int, default=128, help="of a prediction")
    parser.add_argument("--deepspeed-python", type=Path, help="the python of a venv that has DeepSpeed")
    parser.add_argument("--trl-python", type=Path, help="the python of a venv that has TRL and peft")
    parser.add_argument("--release-python", type=Path, help="the python of a venv with another shardtrain")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test split, as JSON Lines")
    flags = parser.parse_args()
    for name, part in parts.items():
        if flags.part in (None, name):
            part(flags)
