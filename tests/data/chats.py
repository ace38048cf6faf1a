"""A small chat model's tokenizer, and chat templates in the styles that real models use."""

import json
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from shardtrain.data.files import FileLocation
from shardtrain.data.read.conversations import conversation_of
from shardtrain.data.read.fields import Record
from shardtrain.data.text.tokenizer import Tokenizer
from shardtrain.data.text.vocabularies import bytes_tokenizer

SPECIAL = ["<s>", "</s>", "<|", "|>", "<think>", "</think>", "<call>"]

_TURN = "{{ '<|' + m.role + '\\n' }}"
_END = "{{ '|>\\n' }}"
_PROMPT = "{% if add_generation_prompt %}{{ '<|assistant\\n' }}{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"


def chat_ml(body="{{ m.content }}", prompt=_PROMPT, before=""):
    return (
        "{{ bos_token }}" + before + "{% for m in messages %}" + _TURN + body + _END + "{% endfor %}" + prompt
    )


PLAIN = chat_ml()
WITH_TOOLS = chat_ml("{{ m.content }}" + _CALLS, before=_TOOLS)


def write_tokenizer(folder, template=PLAIN, **settings):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["user\nassistant\nsystem\nyes\nno\none two three"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config |= {"chat_template": template} if template else {}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config | settings))
    return backend.get_vocab_size()


def chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[at % len(roles)], "content": text} for at, text in enumerate(texts)]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def byte_tokenizer(template, special=SPECIAL, stops=("</s>",)):
    """It has no merges, and needs no files. The first of `stops` ends a text."""
    base = bytes_tokenizer().with_new_tokens([*special, *stops])
    extras = {"chat_template": template, "bos_token": "<s>"}
    return Tokenizer(base.definition, stops[0], extras, model_stops=tuple(stops))


def call(name, **arguments):
    return {"id": f"{name:_<9}"[:9], "type": "function", "function": {"name": name, "arguments": arguments}}


def encoded(encoder, record, notes=None):
    """The sequences of a record that has `messages`, and perhaps a `prompt`."""
    record = Record(FileLocation(Path("a.jsonl"), 1), list(record), list(record.values()))
    conversation = conversation_of(record, record["messages"], record.get("prompt"))
    return encoder.encode(conversation, ([] if notes is None else notes).append)


def turns_in(sequences, tokenizer):
    """For each run of counted tokens, the text before it and its own."""
    turns = []
    for ids, counts in sequences:
        edges = np.flatnonzero(np.diff(counts, prepend=False, append=False)).reshape(-1, 2)
        turns += [(tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])) for start, end in edges]
    return turns
