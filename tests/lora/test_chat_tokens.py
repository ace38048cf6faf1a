"""A base model learns the tokens of a chat template, and tokens that it did not have."""

import peft
import pytest
import torch
import transformers

from data.chats import SPECIAL, chat, write_lines, write_tokenizer
from lora.adapters import assert_exports_agree, strictly
from models.hf.tiny import load, run_in, save_tiny
from shardtrain.cli import export, resume
from shardtrain.run.builders import build_groups, build_model
from support.runs import request_for

BEGIN, END = SPECIAL.index("<|"), SPECIAL.index("|>")


def base_model(folder, kind, answer, spare_rows=0, **options):
    """Returns the settings of a run. With spare rows, those and the template's tokens were never learnt."""
    base, size = folder / "base", write_tokenizer(folder / "tokenizer")
    model = save_tiny(base, kind, vocab_size=size + spare_rows, bos_token_id=0, eos_token_id=1, **options)
    if spare_rows:
        unused, head = [BEGIN, END, *range(size, size + spare_rows)], model.lm_head.weight.data
        head[unused] = head[END] + 1e-3 * torch.randn_like(head[unused])
        model.save_pretrained(base)
    write_tokenizer(base)
    questions = [f"{first} {second}" for first in ("one", "two", "three") for second in ("yes", "no")]
    write_lines(path := folder / "chats.jsonl", [{"messages": chat(q, answer)} for q in questions])
    data = f"data.path={path}", f"data.val_path={path}", "trainer.batch_size=6", "trainer.epochs=null"
    return ["+recipe=chat", f"model.pretrained={base}", *data, "trainer.device=cpu", "optimizer.lr=3e-2"]


def answer_of(model, folder):
    """With the tokenizer and the generation config of the export in `folder`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat("one no"), add_generation_prompt=True, return_tensors="pt")
    settings = transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=12)
    return tokenizer.decode(
        model.generate(**prompt, generation_config=settings)[0, prompt.input_ids.size(1) :]
    )


def test_both_exports_of_a_base_model_stop(tmp_path):
    settings = *base_model(tmp_path, "llama", "yes", spare_rows=30), "lora.rank=4"
    for rule, tokens in ("unlearnt", [BEGIN, END]), ("special", [0, BEGIN, END]), ("new", []):
        model, _ = build_model(request_for([*settings, f"lora.tokens={rule}"]))
        rows = [ids.tolist() for name, ids in model.named_buffers() if name.endswith("token_ids")]
        assert rows == ([tokens] * 2 if tokens else [])
    merged = assert_exports_agree(run_in(tmp_path / "run", *settings, "trainer.steps=30"), tmp_path / "base")
    assert answer_of(merged, tmp_path / "merged") == "yes|>"
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert answer_of(adapted, tmp_path / "adapter") == "yes|>"


def test_rows_get_a_rate_of_their_own_unless_the_user_gives_one(tmp_path):
    settings = *base_model(tmp_path, "llama", "yes", spare_rows=3), "lora.rank=4"
    own = "param_groups=[{match:'*.lora_rows',lr_scale:2}]"
    for words, scale in ("", 1), ("optimizer.lr=5e-4", 10), ("optimizer.lr=1e-6", 25), (own, 2):
        request = request_for([*settings, *words.split()])
        model, _ = build_model(request)
        scales = {
            p: group["lr_scale"] for group in build_groups(request.config, model) for p in group["params"]
        }
        assert scales.pop(model.embed.lora_rows) == scales.pop(model.head.output.lora_rows) == scale
        assert set(scales.values()) == {1}


def test_new_tokens_grow_a_tied_table_under_lora(tmp_path):
    settings = base_model(tmp_path, "llama", "<new>", tie_word_embeddings=True)
    first = "data.new_tokens=['<new>','<unseen>']", "lora.rank=2", "parallel.tp=2", "trainer.steps=2"
    run = run_in(tmp_path / "run", *settings, *first, "lr_schedule=constant")
    assert resume.main([str(run), "trainer.steps=40", "parallel.tp=1"]) == 0
    assert export.main([str(run), str(tmp_path / "merged")]) == 0
    assert export.main([str(run), str(tmp_path / "adapter"), "--adapter"]) == 0
    merged = load(tmp_path / "merged")
    with strictly():
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert merged.config.vocab_size == load(tmp_path / "base").config.vocab_size + 2
    ids = torch.arange(merged.config.vocab_size)[None, -20:]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert answer_of(merged, tmp_path / "merged").startswith("<new>")


@pytest.mark.parametrize("spare_rows", [0, 3])
def test_a_full_fine_tune_starts_new_tokens_at_the_mean_or_in_a_spare_row(tmp_path, spare_rows):
    settings = base_model(tmp_path, "qwen2", "<new>", spare_rows, tie_word_embeddings=False)
    options = "data.new_tokens=['<new>']", "optimizer.lr=1e-30", "trainer.steps=1"
    assert export.main([str(run_in(tmp_path / "run", *settings, *options)), str(tmp_path / "out")]) == 0
    before, after = load(tmp_path / "base").state_dict(), load(tmp_path / "out").state_dict()
    size = len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out"))
    for name in ("lm_head.weight", "model.embed_tokens.weight") * (not spare_rows):
        assert size > len(before[name])
        before[name] = torch.cat([before[name], before[name].mean(0).expand(size - len(before[name]), -1)])
    torch.testing.assert_close(after, before)
