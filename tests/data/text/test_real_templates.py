"""Holds the counted tokens against the chat templates of real models, which the trl package collects.

The oracle renders each answer's prompt alone with `apply_chat_template`, and knows each family's stop tokens.
"""

import json
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from data.chats import byte_tokenizer, call, chat, encoded, turns_in
from shardtrain.core.errors import Refusal
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.rendering import ChatTemplate

pytestmark = pytest.mark.templates

FOLDER = Path(
    os.environ.get("TRL_FILES", Path(__file__).parents[3] / ".venv-templates"), "trl/chat_templates"
)
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
# The first entry with which a template's name begins. The first token of each ends a text.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    ("gemma4", "diffusion_gemma"): ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    ("llava", "mistral"): ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    ("phi3", "phi4_mini"): ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "ABOUT1", "parameters": SCHEMA}}
    for name in ("weather", "clock")
]


def says(content, **more):
    return {"role": "assistant", "content": content} | more


def asks(content):
    return {"role": "user", "content": content}


def calling(content, *names, number=0, **more):
    calls = [call(name, city=f"CITY{number}{name.upper()}") for name in names]
    results = [
        {"role": "tool", "name": name, "tool_call_id": each["id"], "content": f"RESULT{number}{name.upper()}"}
        for name, each in zip(names, calls, strict=True)
    ]
    return [says(content, tool_calls=calls, **more), *results]


def episode(number, steps):
    calls = (
        calling("", "weather", number=number + at, reasoning_content=f"WHY{number + at}X") for at in steps
    )
    return [asks(f"ASK{number}X"), *chain(*calls), says(f"SAY{number}X")]


CASES = {
    "one turn": chat("ASK1", "SAY1"),
    "system": [{"role": "system", "content": "RULES1"}, *chat("ASK1", "SAY1", "ASK2", "SAY2")],
    "several turns": chat(*(f"{kind}{number}" for number in range(7) for kind in ("ASK", "SAY"))),
    "reasoning": [
        *(asks("ASK1"), says("SAY1", reasoning_content="WHY1")),
        *(asks("ASK2"), says("SAY2", reasoning_content="WHY2")),
    ],
    "inline reasoning": chat(
        "ASK1", "<think>\nWHY1\n</think>\n\nSAY1", "ASK2", "<think>\nWHY2\n</think>\n\nSAY2"
    ),
    "tools": [asks("ASK1"), *calling("", "weather"), says("SAY1"), asks("ASK2"), says("SAY2")],
    "parallel calls": [asks("ASK1"), *calling("", "weather", "clock"), says("SAY1")],
    "text beside a call": [asks("ASK1"), *calling("BESIDE1", "weather"), says("SAY1")],
    "agent": [*episode(10, range(6)), *episode(20, range(6))],
}


def words_of(value):
    return re.findall(r"(?:ASK|SAY|WHY|CITY|RESULT|RULES|BESIDE|ABOUT)\d+[A-Z]*", json.dumps(value))


class Oracle:
    def __init__(self, name):
        template = (FOLDER / f"{name}.jinja").read_text()
        self.stops = next(stops for start, stops in STOPS.items() if name.startswith(start))
        special = re.findall(r"<[|\uff5c][^<>\s'\"]+>|</?think>", template)
        self.tokenizer = byte_tokenizer(template, special, self.stops)
        self.theirs = PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(self.tokenizer.definition),
            bos_token="<s>",
            eos_token=self.stops[0],
            chat_template=template,
        )
        self.takes_parts = name.startswith(("idefics", "llava")) or name == "smolvlm"
        self.takes_text_arguments = name.startswith("deepseekv3")

    def render(self, messages, tools, **variables):
        messages = json.loads(json.dumps(messages))
        for message in messages:
            if self.takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for each in message.get("tool_calls", ()) if self.takes_text_arguments else ():
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        return self.theirs.apply_chat_template(messages, tools=tools, tokenize=False, **variables)

    def loses_something(self, messages, tools):
        """Whether transformers raises or drops a part, at the point where that part is first needed."""
        with suppress(Exception):
            start = 0
            for index in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
                prompt = self.render(messages[:index], tools, add_generation_prompt=True)
                whole = self.render(messages[: index + 1], tools)
                if not set(words_of([messages[start:index], tools])) <= set(words_of(prompt)):
                    return True
                if not set(words_of(messages[index])) <= set(words_of(whole)):
                    return True
                start = index + 1
            return False
        return True

    def check(self, messages, tools, turns, variables):
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        assert len(turns) == len(answers)
        stop = "|".join(map(re.escape, self.stops))
        for index, (context, answer) in zip(answers, turns, strict=True):
            # Templates that read reasoning only from a key of its own get it there.
            forms = [messages[: index + 1], list(map(with_reasoning_apart, messages[: index + 1]))]
            prompts = [
                self.render(form[:-1], tools, add_generation_prompt=True, **variables) for form in forms
            ]
            assert context in prompts
            assert re.search(stop, answer).end() == len(answer), answer
            assert sorted(set(words_of(answer))) == sorted(words_of(messages[index])), answer
            since_opening = (context + answer).rpartition(words_of(messages[index - 1])[-1])[2]
            assert since_opening.count("<think>") <= since_opening.count("</think>") <= 1, since_opening
            # Wherever transformers' own text goes on from the prompt with all of the turn, it is the answer.
            rests = [self.render(form, tools, **variables).partition(context)[2] for form in forms]
            rests = [
                re.split(stop, rest)[0] for rest in rests if set(words_of(answer)) <= set(words_of(rest))
            ]
            assert not rests or re.split(stop, answer)[0] in rests
        seen = {word for turn in turns for word in words_of(turn)}
        assert seen == set(words_of([messages, tools]))


def with_reasoning_apart(message):
    inline = re.fullmatch(r"<think>\n(\w+)\n</think>\n\n(\w+)", message["content"])
    return says(inline[2], reasoning_content=inline[1]) if inline else message


@pytest.fixture(scope="module")
def tally(request):
    outcomes = defaultdict(Counter)
    yield outcomes
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        for case, counts in outcomes.items():
            print(
                f"\n{case}: " + "; ".join(f"{count} {what}" for what, count in counts.most_common()), end=""
            )


def test_the_templates_are_there():
    assert len(NAMES) > 80, "Run `make test-templates`, which installs them."


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_learnt_as_it_is_written_at_inference_or_the_record_is_refused(
    name, tally, monkeypatch
):
    oracle = Oracle(name)
    encoder = ConversationEncoder(oracle.tokenizer)
    for case, messages in CASES.items():
        tools, notes = TOOLS if any("tool_calls" in message for message in messages) else None, []
        try:
            sequences = encoded(encoder, {"messages": messages, "tools": tools}, notes)
        except Refusal as refusal:
            assert oracle.loses_something(messages, tools), (case, refusal)
            cause = re.search(r"template (raised|leaves out \w+ \w+|\w+ \w+ \w+)", str(refusal))[1]
            tally[case][f"refused ({cause})"] += 1
            continue
        is_switched = any("thinking on" in note for note in notes)
        variables = {"enable_thinking": True, "thinking": True} if is_switched else {}
        oracle.check(messages, tools, turns_in(sequences, oracle.tokenizer), variables)
        tally[case]["learnt in one sequence" if len(sequences) == 1 else "learnt in several"] += 1

    # Where a long conversation is one sequence, few of its prompts are rendered whole.
    lengths, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, one, **more: lengths.append(len(one.messages)) or render(self, one, **more),
    )
    trace = [asks("ASK1"), *chain(*(calling("", "weather", number=at) for at in range(30)))][:-1]
    for messages in chat(*map(str, range(60))), trace:
        lengths.clear()
        with suppress(Refusal):
            if len(encoded(encoder, {"messages": messages})) == 1:
                assert sum(length > 20 for length in lengths) <= 8, messages[1]
