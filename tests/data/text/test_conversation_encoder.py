"""Every part of a conversation is learnt as the model writes it at inference, is context, or is refused."""

import json
import random
import resource
import signal
from pathlib import Path

import jinja2
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from data.chats import PLAIN, WITH_TOOLS, byte_tokenizer, call, chat, chat_ml, encoded, turns_in
from shardtrain.core.errors import Refusal
from shardtrain.data.files import FileLocation
from shardtrain.data.read.conversations import Conversation, conversation_of
from shardtrain.data.read.fields import Record
from shardtrain.data.text import conversation_encoder, rendering
from shardtrain.data.text.conversation_encoder import ConversationEncoder
from shardtrain.data.text.tokenizer import Tokenizer, byte_symbols

TWO_TURNS = chat("one?", "yes", "two?", "no")
QUESTION, ANSWER = TWO_TURNS[:2]
THINKING = chat("one?", "<think>hm</think>yes", "two?", "<think>so</think>no")
CALLING = {"role": "assistant", "content": None, "tool_calls": [call("add", x=1), call("add", x=2)]}
TOOL_USE = [QUESTION, CALLING, *chat("3", "4", roles=["tool"]), ANSWER]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def prompt_with(text):
    return "{% if add_generation_prompt %}<|assistant\n{{ " + text + " }}{% endif %}"


CALLS = (
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
DROPS_EARLIER = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
NEVER_THINKS = chat_ml("{{ m.content.split('</think>')[-1] }}", prompt_with("'<think>\\n'"))
THOUGHT = "<think>{{ m.reasoning_content }}</think>"
KEEPS_REASONING = chat_ml("{% if m.reasoning_content %}" + THOUGHT + "{% endif %}{{ m.content }}" + CALLS)
SINCE_THE_QUESTION = chat_ml(
    "{% if m.reasoning_content and loop.index0 > last.user %}"
    + THOUGHT
    + "{% endif %}{{ m.content }}"
    + CALLS,
    before="{% set last = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}",
)
OFF_BY_DEFAULT = chat_ml(
    "{% if m.role == 'assistant' %}" + THOUGHT + "{% endif %}{{ m.content }}",
    prompt_with("'<think>' if enable_thinking else '<think></think>'"),
)
INSTRUCT = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages %}{% if m.role == 'user' %}[{{ system if loop.last }}{{ m.content | trim }}]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
NEXT_ROLE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ENDS_DIFFERENTLY = PLAIN.replace(
    "{{ '|>\\n' }}", "{{ eos_token if loop.last and m.role == 'assistant' else '|>' }}"
)


def learnt(template, messages, stops=("</s>",), notes=None, **record):
    """How many sequences it takes, and each answer with the text before it."""
    tokenizer = byte_tokenizer(template, stops=stops)
    sequences = encoded(ConversationEncoder(tokenizer), {"messages": messages} | record, notes)
    return len(sequences), turns_in(sequences, tokenizer)


def answers(*arguments, **more):
    return [answer for _, answer in learnt(*arguments, **more)[1]]


def rendered(template, messages, **variables):
    messages = [message | {"content": message["content"] or ""} for message in messages]
    return jinja2.Template(template).render(messages=messages, bos_token="<s>", eos_token="</s>", **variables)


STYLES = {
    "drops earlier reasoning": (
        chat_ml(DROPS_EARLIER),
        THINKING,
        2,
        [m["content"] + "|>" for m in THINKING[1::2]],
    ),
    "has no reasoning to drop": (chat_ml(DROPS_EARLIER), TWO_TURNS, 1, ["yes|>", "no|>"]),
    "never writes reasoning": (NEVER_THINKS, THINKING, 2, ["hm</think>yes|>", "so</think>no|>"]),
    "opens reasoning that is not there": (NEVER_THINKS, TWO_TURNS[:2], 1, ["\n</think>\n\nyes|>"]),
    "closes reasoning in its prompt alone": (
        chat_ml(prompt=prompt_with("'<think></think>'")),
        TWO_TURNS,
        2,
        ["yes|>", "no|>"],
    ),
    "moves the system prompt": (
        INSTRUCT,
        [*chat("be brief", roles=["system"]), *chat(" one? ", "yes", "two?", "no")],
        2,
        [" yes</s>", " no</s>"],
    ),
    "always prompts": (chat_ml(prompt="<|assistant\n{{ '' }}"), TWO_TURNS, 1, ["yes|>", "no|>"]),
    "ends the text": (
        chat_ml(prompt="{{ '<|assistant\\n' if add_generation_prompt else eos_token }}"),
        TWO_TURNS,
        1,
        ["yes|>", "no|>"],
    ),
    "ends earlier turns without stopping": (ENDS_DIFFERENTLY, TWO_TURNS, 2, ["yes</s>", "no</s>"]),
    "counts turns": (chat_ml(before="{{ messages | length }}"), TWO_TURNS, 2, ["yes|>", "no|>"]),
    "takes two answers in a row": (PLAIN, [QUESTION, ANSWER, *TWO_TURNS[3:]], 1, ["yes|>", "no|>"]),
    "needs a content": (
        chat_ml("{{ m.content + '' }}" + CALLS),
        TOOL_USE,
        1,
        ['<call>add{"x": 1}<call>add{"x": 2}|>', "yes|>"],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_each_answer_follows_its_own_generation_prompt_with_a_template_that(style):
    template, messages, num_sequences, expected = STYLES[style]
    ends = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = [rendered(template, messages[:end], add_generation_prompt=True) for end in ends]
    assert learnt(template, messages) == (num_sequences, list(zip(prompts, expected, strict=True)))


def test_templates_that_have_no_prompt_or_take_only_parts_or_text():
    expected = learnt(PLAIN, TWO_TURNS)
    assert learnt(chat_ml(prompt=""), TWO_TURNS) == expected
    assert learnt(chat_ml("{% for part in m.content %}{{ part.text }}{% endfor %}"), TWO_TURNS) == expected
    as_text = WITH_TOOLS.replace("arguments | tojson", "arguments + ''")
    assert learnt(as_text, TOOL_USE) == learnt(WITH_TOOLS, TOOL_USE)


def test_an_answer_ends_with_whichever_token_stops_the_model():
    stops = ("</s>", "<user>", "<tool>")
    assert answers(NEXT_ROLE, TWO_TURNS, stops) == ["yes<user>", "no<user>"]
    calls = '<call>add{"x": 1}<call>add{"x": 2}<tool>'
    assert answers(NEXT_ROLE, TOOL_USE, stops) == [calls, "yes<user>"]
    assert answers(NEXT_ROLE, TOOL_USE[:2], stops) == [calls]
    with pytest.raises(Refusal, match="follows a tool call with no token at which the model stops"):
        learnt(NEXT_ROLE, TOOL_USE, stops[:2])
    assert answers(ENDS_DIFFERENTLY, TWO_TURNS, ("</s>", "|>")) == ["yes|>", "no</s>"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (KEEPS_REASONING, "<think>hm</think>yes|>"),
        (NEVER_THINKS, "hm\n</think>\n\nyes|>"),
        (OFF_BY_DEFAULT, "hm</think>yes|>"),
        (KEEPS_REASONING.replace("reasoning_content", "thinking"), "<think>hm</think>yes|>"),
    ],
    ids=["reads it", "never writes it", "is off by default", "has another name for it"],
)
def test_reasoning_is_learnt_under_each_of_its_names_and_inline(template, expected):
    forms = [{name: "hm"} for name in ("reasoning_content", "reasoning", "thinking")]
    inline = "<think>\nhm\n</think>\n\nyes" if template == NEVER_THINKS else "<think>hm</think>yes"
    forms += [{"reasoning": "hm", "reasoning_content": "hm"}, {"content": inline}]
    forms += [{"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}]}]
    assert [answers(template, [QUESTION, ANSWER | form]) for form in forms] == [[expected]] * len(forms)


def test_flags_of_other_trainers_make_an_answer_context():
    both = learnt(PLAIN, TWO_TURNS)[1]

    def with_flag(name, value):
        return learnt(PLAIN, [QUESTION, ANSWER | {name: value}, *TWO_TURNS[2:]])[1]

    for name in "weight", "loss", "train", "training", "trainable", "loss_mask", "step_loss_mask":
        assert [with_flag(name, value) for value in (False, 0.0, True, 1, None)] == [both[1:]] * 2 + [
            both
        ] * 3
    assert [with_flag("masked", value) for value in (True, False)] == [both[1:], both]
    assert learnt(PLAIN, TWO_TURNS, message_loss_mask=[0, 0, 0, 1])[1] == both[1:]


def test_tools_in_every_spelling():
    function = {"name": "add", "parameters": {"type": "object"}}
    expected = learnt(WITH_TOOLS, TOOL_USE, tools=[{"type": "function", "function": function}])
    assert json.dumps(function) in expected[1][0][0]
    as_text = function | {"parameters": json.dumps(function["parameters"])}
    assert learnt(WITH_TOOLS, TOOL_USE, functions=json.dumps([as_text])) == expected


def test_text_that_only_looks_like_messages_stays_text():
    route = '[{"from": "Paris", "role": "start"}]'
    assert answers(PLAIN, route, prompt="[1] where?") == [route + "|>"]
    assert answers(PLAIN, json.dumps([ANSWER]), prompt=json.dumps(TWO_TURNS[:3])) == ["yes|>"]


def test_an_empty_answer_is_learnt_if_the_user_allows_it():
    record = Record(FileLocation(Path("a.jsonl"), 1), [], [])
    assert conversation_of(record, "", "one?", allow_empty=True).counted == [1]


def test_what_is_neither_learnt_nor_read_is_noted():
    notes = []
    first = ANSWER | {"weight": 0, "reasoning": "hm", "time": "2020-01-01 10:00"}
    messages = [QUESTION | {"train": True}, first, *TWO_TURNS[2:]]
    system = {"role": "system", "content": json.dumps(TOOLS)}
    learnt(
        SINCE_THE_QUESTION, [system, *messages], notes=notes, tools=TOOLS, chat_template_kwargs={"mood": 1}
    )
    assert len(notes) == 3
    assert all(word in note for word, note in zip(["'mood'", "'time'", "reasoning"], notes, strict=True))


def random_conversation(rng):
    messages = chat("rules", roles=["system"]) * rng.randrange(2)

    def say(role, **more):
        text = rng.choice(["ok", f"text {len(messages)}", "é世 <b> {{ x }}", "assistant\nok|>"])
        if role == "assistant":
            more |= {"reasoning_content": f"why {len(messages)}"} if rng.random() < thinks else {}
            more |= {"weight": 0} if rng.random() < 0.15 else {}
        messages.append({"role": role, "content": text} | more)

    thinks = rng.choice([0, 0.1, 0.7])
    for _ in range(rng.randint(1, 8)):
        say("user")
        for _ in range(rng.choice([0, 0, 1, 7])):
            say("assistant", tool_calls=[call("add", x=at) for at in range(rng.randint(1, 2))])
            say("tool")
        say("assistant")
    messages[-1].pop("weight", None)
    return messages


NUMBERED = KEEPS_REASONING.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}")


@pytest.mark.parametrize(
    "template", [KEEPS_REASONING, SINCE_THE_QUESTION, NUMBERED], ids=["keeps", "drops", "numbers"]
)
def test_random_conversations_give_what_rendering_each_answer_alone_gives(template):
    rng, tokenizer, theirs = random.Random(0), byte_tokenizer(template), jinja2.Template(template)
    encoder = ConversationEncoder(tokenizer)
    for _ in range(20):
        messages, expected, fewest = random_conversation(rng), [], 0
        for at, message in enumerate(messages):
            if message["role"] == "assistant" and "weight" not in message:
                prompt = theirs.render(messages=messages[:at], bos_token="<s>", add_generation_prompt=True)
                whole = theirs.render(messages=messages[: at + 1], bos_token="<s>")
                fewest += not (expected and prompt.startswith("".join(expected[-1])))
                expected.append((prompt, whole.removeprefix(prompt).removesuffix("\n")))
        sequences = encoded(encoder, {"messages": messages})
        assert (turns_in(sequences, tokenizer), len(sequences)) == (expected, fewest), messages


def test_no_token_reaches_across_the_end_of_the_prompt():
    line_break = byte_symbols()[10]
    vocabulary = {token: at for at, token in enumerate([*byte_symbols(), line_break * 2])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [(line_break, line_break)]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["|>"])
    encoder = ConversationEncoder(Tokenizer(backend.to_str(), "|>", {"chat_template": PLAIN}))
    ((ids, counts),) = encoded(encoder, {"messages": chat("one?", "\nyes\n\n")})
    assert ids[: counts.argmax()].tolist() == encoder.prompt_ids(Conversation("A prompt", [QUESTION]))
    assert ids[counts].tolist() == backend.encode("\nyes\n\n|>").ids


def without(role):
    return WITH_TOOLS.replace("in messages", f"in messages if m.role != '{role}'")


def answered(**changes):
    return {"messages": [QUESTION, ANSWER | changes]}


SYSTEM = {"role": "system", "content": "x"}
DEEP = "[" * 100_000 + "]" * 100_000
FAULTS = [
    (
        {"messages": chat("a", "b", roles=["user", "asistant"])},
        "message 2 has the unknown role .*mean assistant",
    ),
    ({"messages": chat("a")}, "no assistant turn.*Add one"),
    ({"messages": []}, "no assistant turn"),
    ({"messages": None}, "no list of messages"),
    ({"messages": ["hello"]}, "message 1 has no role"),
    ({"messages": str([ANSWER]), "prompt": "one?"}, "broken JSON"),
    (answered(content=None), "message 2 has no content"),
    (answered(content=" "), "message 2 is an empty answer"),
    (answered(content=[{"type": "image_url", "image_url": "a.png"}]), "a part of type 'image_url'"),
    (answered(content=[{"type": "text", "text": "a", "train": False}]), "'train' on a part"),
    (answered(content="\ud83d"), "half of a character"),
    (answered(images=["a.png"]), "message 2 has 'images'"),
    (answered() | {"image": "a.png"}, "has 'image'"),
    (answered(weight=0.5), "the weight 0.5"),
    (answered(loss="false"), "the loss 'false'"),
    (answered(mask=True), "'mask', which does not say clearly"),
    (answered(train_detail=[{"begin_offset": 0}]), "'train_detail'"),
    (answered() | {"loss_mask": [1]}, "a 0 or a 1 for each message"),
    (answered(tool_calls=[{"function": {}}]), "tool call with no name"),
    (answered(tool_calls=DEEP), "JSON|nested"),
    (answered(tool_calls=[{"name": "add", "arguments": DEEP}]), "JSON|nested"),
    (answered(tool_plan="add"), "leaves out the 'tool_plan' of message 2"),
    (answered(analysis="I should answer this with a yes."), "leaves out the 'analysis' of message 2"),
    (answered(reasoning="hm"), "leaves out the reasoning of the assistant message 2"),
    ({"messages": [SYSTEM, *TWO_TURNS], "system": "y"}, "system field differs"),
    ({"messages": TWO_TURNS * 5000}, "20,000 messages, and the limit is 10,000"),
    ({"messages": TOOL_USE}, "leaves out tool call 1 of the assistant message 2", PLAIN),
    (
        {"messages": TOOL_USE},
        "leaves out tool call 2",
        WITH_TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
    ),
    ({"messages": TOOL_USE, "tools": TOOLS}, "leaves out the tools", KEEPS_REASONING),
    ({"messages": TOOL_USE}, "leaves out the text of the tool message 3", without("tool")),
    ({"messages": [SYSTEM, *TWO_TURNS]}, "leaves out the text of the system message 1", without("system")),
    (
        {"messages": [QUESTION, CALLING | {"content": "add"}]},
        "leaves out the text of the assistant message 2",
        chat_ml("{{ m.content if not m.tool_calls }}" + CALLS),
    ),
    (
        {"messages": chat("a" * 40, "b")},
        "leaves out the text of the user message 1",
        chat_ml("{{ m.content[:30] }}"),
    ),
    (
        {"messages": [SYSTEM, ANSWER]},
        "raised .*No system role.*data.chat_template",
        chat_ml("{{ raise_exception('No system role.') if m.role == 'system' else m.content }}"),
    ),
    (
        answered(reasoning="hm") | {"chat_template_kwargs": {"enable_thinking": False}},
        "does not write it after its own generation prompt",
        OFF_BY_DEFAULT,
    ),
    (
        {"messages": TOOL_USE},
        "ends it with .*where the model does not stop",
        WITH_TOOLS.replace("{{ '|>\\n' }}", "{{ '|>\\n' if not m.tool_calls }}"),
    ),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[1][:40])
def test_a_faulty_conversation_is_refused_with_its_line(fault):
    record, message, template = (*fault, WITH_TOOLS)[:3]
    with pytest.raises(Refusal, match=rf"a\.jsonl, line 1.*({message})"):
        learnt(template, **record)


DOUBLING = (
    "{% set s = namespace(x='x' * 1000) %}{% for _ in range(99) %}{% set s.x = s.x ~ s.x %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template.*Set data.chat_template"),
        ("{% for m in messages %}", "not valid Jinja .line 1"),
        ("{{ messages[-1].content }}|>", "does not render every message"),
        (PLAIN.replace("|>", "<end>"), "no special token that ends the turn"),
        (chat_ml(before="{{ messages.__class__.__base__ }}"), "SecurityError"),
        (chat_ml(before="{{ messages.append(1) }}"), "SecurityError"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "runs for more than",
        ),
        ("{{ 7 ** 999999999 > 1 }}", "runs for more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        (DOUBLING, "more than 256 MiB of memory"),
        ("{{ 'x'.center(10 ** 10) | length }}", "more than 256 MiB of memory"),
        ("{{ bos_token * 20000000 }}", "writes more than 33,554,432 characters"),
    ],
    ids=lambda value: (value or "")[:30],
)
def test_a_template_that_cannot_serve_is_refused(template, message, monkeypatch):
    monkeypatch.setattr(rendering, "MAX_MEMORY", 256 << 20)
    if "runs" in message:
        monkeypatch.setattr(rendering, "MAX_SECONDS", 0.1)
    before = resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGVTALRM), (0, 0)
    with pytest.raises(Refusal, match=message):
        ConversationEncoder(byte_tokenizer(template))
    timer = signal.getitimer(signal.ITIMER_VIRTUAL)
    assert (resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGVTALRM), timer) == before


def test_a_prompt_is_refused_too_if_a_part_of_it_is_left_out():
    encoder = ConversationEncoder(byte_tokenizer(without("system")))
    with pytest.raises(
        Refusal, match="The prompt: the chat template leaves out the text of the system message"
    ):
        encoder.prompt_ids(Conversation("The prompt", [SYSTEM, QUESTION]))


@pytest.mark.parametrize("template", [KEEPS_REASONING, SINCE_THE_QUESTION], ids=["keeps", "drops"])
def test_an_agents_trace_is_rendered_a_bounded_number_of_times(template, monkeypatch):
    sizes, render = [], rendering.ChatTemplate.render

    def counting(*arguments, **more):
        sizes.append(len(text := render(*arguments, **more)))
        return text

    monkeypatch.setattr(rendering.ChatTemplate, "render", counting)
    step = [CALLING | {"reasoning": "hm"}, *chat("ok", roles=["tool"])]
    count, turns = learnt(template, [QUESTION, *step * 400, ANSWER])
    assert (count, len(turns)) == (1, 401)
    # Rendering each prompt whole would take 400 times the conversation's length.
    assert sum(sizes) < 15 * len(turns[-1][0])


@pytest.mark.parametrize("limit", ["MAX_SEQUENCE_MESSAGES", "MAX_SEQUENCE_CHARACTERS"])
def test_answers_that_each_need_a_sequence_have_a_limit(limit, monkeypatch):
    monkeypatch.setattr(conversation_encoder, limit, 2000)
    assert learnt(PLAIN, THINKING * 10)[0] == 1
    with pytest.raises(Refusal, match=r"sequences of their own, and those pass the limit of .*2,000"):
        learnt(chat_ml(DROPS_EARLIER), THINKING * 30)
