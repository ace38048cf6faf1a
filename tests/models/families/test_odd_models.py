"""Models that are unlike the usual tiny copy still split, and match one plain process."""

import numpy as np
import torch

from models.hf.tiny import fine_tuning, save_tiny
from shardtrain.core.errors import Refusal
from shardtrain.core.rank import Rank
from shardtrain.verify.compare import verify_rank
from shardtrain.verify.findings import TOLERANCES
from support.ranks import on_ranks
from support.runs import request_for

UNTIED = {"tie_word_embeddings": False}


def faults_on(world_size, folder, cases):
    """Each case is a kind of model, its options, and overrides."""
    np.save(tokens := folder / "tokens.npy", np.random.default_rng(0).integers(0, 11, 600).astype(np.uint16))
    requests = {}
    for number, (kind, options, overrides) in enumerate(cases):
        save_tiny(folder / str(number), kind, bos_token_id=1, eos_token_id=1, **options)
        for file in (folder / str(number)).glob("tokenizer*"):
            file.unlink()
        job = [*fine_tuning(folder / str(number), tokens), *overrides.split()]
        requests[f"{kind} {options} {overrides}"] = request_for(job)

    def faults_of(request):
        try:
            steps = verify_rank((request, 2), Rank(torch.device("cpu")))
        except Refusal as refusal:
            return [str(refusal)]
        return [fault for findings in steps for fault in findings.mismatches(TOLERANCES["fp32"])]

    found = on_ranks(world_size, lambda: {case: faults_of(request) for case, request in requests.items()})[0]
    return {case: faults for case, faults in found.items() if faults}


def test_adapters_on_late_layers_and_a_small_vocabulary(tmp_path):
    deep, late = {"num_hidden_layers": 4}, "lora.rank=2 lora.targets=[layers.3.*]"
    cases = [
        ("qwen2", deep, f"{late} parallel.tp=2"),
        ("qwen2", deep, f"{late} parallel.pp=2"),
        ("qwen2", deep, f"{late} parallel.pp=2 parallel.schedule=zero_bubble parallel.zero=3"),
        ("llama", deep, f"{late} parallel.pp=2"),
        ("qwen2", {"vocab_size": 11}, "parallel.tp=2"),
        ("qwen2", {"vocab_size": 11}, "parallel.pp=2"),
        ("qwen2", {"vocab_size": 11}, "parallel.cp=2"),
    ]
    assert faults_on(2, tmp_path, cases) == {}


def test_three_tensor_ranks(tmp_path):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3}
    cases = [
        ("gpt2", UNTIED | {"n_head": 3, "n_positions": 12}, "parallel.tp=3"),
        ("gpt2", UNTIED | {"n_head": 3, "n_embd": 192}, "parallel.tp=3 parallel.sequence=true"),
        ("gpt2", UNTIED | {"n_head": 3, "n_embd": 27, "n_inner": 50}, "parallel.tp=3"),
        ("qwen2", heads | {"num_key_value_heads": 1}, "parallel.tp=3"),
        ("bloom", {"n_head": 3}, "parallel.tp=3"),
        ("mixtral", heads, "parallel.tp=3"),
    ]
    assert faults_on(3, tmp_path, cases) == {}
