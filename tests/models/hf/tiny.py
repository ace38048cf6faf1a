"""Tiny Hugging Face checkpoints made on the spot, and runs that start from them."""

import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from shardtrain import train
from shardtrain.data.text.vocabularies import bytes_tokenizer
from support.runs import SEQ_LEN

CONTEXT, END = 48, 255
_COMMON = {"vocab_size": 256, "bos_token_id": END, "eos_token_id": END, "initializer_range": 0.2}
_LLAMA = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_SIZES = {
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT},
    "llama": _LLAMA | {"rope_theta": 500.0, "rms_norm_eps": 1e-3},
    "qwen2": _LLAMA | {"tie_word_embeddings": True, "attention_dropout": 0.3},
    "mixtral": _LLAMA | {"num_local_experts": 3},
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "olmoe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16},
    "deepseek_v3": _LLAMA
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_shared_experts": 1}
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6},
    "gemma2": _LLAMA | {"head_dim": 6, "sliding_window": 5, "attn_logit_softcapping": 2.0},
    "opt": _LLAMA | {"ffn_dim": 40, "word_embed_proj_dim": 24},
    "bloom": {"hidden_size": 24, "n_layer": 2, "n_head": 4},
    "xglm": {"d_model": 24, "ffn_dim": 40, "num_layers": 2, "attention_heads": 2},
    "qwen2_moe": _LLAMA
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "gpt_oss": _LLAMA | {"num_local_experts": 4, "head_dim": 6},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "falcon_mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "bert": _LLAMA,
}


def save_tiny(folder, kind, *, shard_size="1GB", dtype=torch.float32, **options):
    """Returns the model. Norms and biases are random too, so that a swap of any two tensors shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | _SIZES[kind] | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    bytes_tokenizer().save(folder)
    return load(folder)


def load(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model.eval()


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_text(folder, seed=0):
    rng, path = random.Random(seed), Path(folder, f"words{seed}.txt")
    path.write_text(" ".join(rng.choices(["one", "two", "three", "four"], k=600)))
    return path


def samples_of(path):
    return torch.tensor(list(Path(path).read_bytes())).unfold(0, SEQ_LEN + 1, SEQ_LEN)


def loss_of(model, samples):
    return F.cross_entropy(model(samples[:, :-1]).logits.flatten(0, 1), samples[:, 1:].flatten())


def plain_sgd(model, text, steps):
    """What `fine_tuning` asks for, done by transformers and torch alone. Returns the losses."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for batch in samples_of(text).split(4)[:steps]:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def fine_tuning(pretrained, text):
    return [
        *(f"model.pretrained={pretrained}", f"data.path={text}", f"data.seq_len={SEQ_LEN}"),
        "data.val_split=tail",
        *("data.shuffle=false", "trainer.batch_size=4", "trainer.device=cpu", "trainer.steps=3"),
        *("optimizer=sgd", "optimizer.lr=0.05", "lr_schedule=constant", "clip.max_norm=null"),
    ]


def run_in(folder, *overrides):
    return Path(train([*overrides, f"hydra.run.dir={folder}"])["run_dir"])
