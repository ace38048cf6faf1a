"""The forms in which people have their pairs, and the faults in them."""

import json

import pytest

from shardtrain.core.errors import Refusal
from shardtrain.data.text.tokenizer import Tokenizer
from support.runs import request_for
from tasks.preferences.plain import command, write


def turn(role):
    return lambda text: {"role": role, "content": text}


user, bot, system = map(turn, ("user", "assistant", "system"))
GOOD = {"prompt": "q", "chosen": "yes", "rejected": "no"}
ASKED = "<s>user\nq</s>\n<s>assistant\n"


@pytest.fixture
def read(folder, tmp_path):
    def read(records, *more):
        """The context and the counted text of each sequence."""
        request = request_for(command(folder / "model", write(tmp_path / "a.jsonl", records), *more))
        tokenizer, split = Tokenizer.load(request.corpus.tokenizer_folder), request.corpus.parts[0].train
        found = []
        for index in range(len(split)):
            for each in request.config.objective.split(split[index][0]):
                ids, counts = each["input_ids"], each["loss_mask"]
                found.append(
                    tuple(tokenizer.decode(x.tolist()) for x in (ids[: counts.argmax()], ids[counts]))
                )
        return found

    return read


def test_every_form_of_a_pair_gives_the_same_tokens(read):
    whole = {"chosen": [user("q"), bot("yes")], "rejected": [user("q"), bot("no")]}
    shared = {"conversations": [{"from": "human", "value": "q"}]}
    forms = [
        GOOD,
        {"question": "q", "chosen": "yes", "rejected": "no"},
        {"prompt": [user("q")], "chosen": [bot("yes")], "rejected": [bot("no")]},
        {"prompt": [user("q")], "chosen": "yes", "rejected": bot("no")},
        whole,
        whole | {"prompt": "q", "messages": whole["chosen"]},
        {name: json.dumps(value) for name, value in whole.items()},
        shared | {"chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}},
    ]
    expected = [(ASKED, "yes</s>"), (ASKED, "no</s>")]
    assert read(forms) == expected * len(forms)
    named = "data.prompt_field=p", "data.chosen_field=a", "data.rejected_field=b"
    assert read([{"p": "q", "a": "yes", "b": "no"}], *named) == expected


@pytest.mark.parametrize(
    ("record", "objective"),
    [
        (GOOD, ["objective=dpo"]),
        ({"prompt": "q", "completion": "yes", "label": True}, ["objective=kto"]),
        ({"prompt": "q"}, ["objective=grpo", "objective.rewards=[exact_match]"]),
    ],
)
def test_a_conversation_ends_its_turn_and_keeps_its_date(folder, tmp_path, caplog, record, objective):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    data = write(tmp_path / "a.jsonl", [record])
    request = request_for(command(folder / "model", data, *objective, f"data.chat_template={template}"))
    tokenizer = Tokenizer.load(request.corpus.tokenizer_folder)
    assert tokenizer.end_of_turn == "</s>"
    assert "strftime_now" not in tokenizer.extras["chat_template"]
    assert "holds no conversations" not in caplog.text


def test_all_that_the_answers_share_is_context(read):
    earlier, tools = [system("s"), user("p"), bot("o"), user("q")], [{"name": "f"}]
    found = read(
        [
            {"chosen": [*earlier, bot("yes")], "rejected": [*earlier, bot("no")]},
            GOOD | {"system": "s", "tools": tools},
            {"chosen": "Human: q\nBot: so good", "rejected": "Human: q\nBot: so gone"},
        ]
    )
    assert found[::2] == [
        (f"<s>system\ns</s>\n<s>user\np</s>\n<s>assistant\no</s>\n{ASKED}", "yes</s>"),
        (f"<t>{json.dumps(tools)}<s>system\ns</s>\n{ASKED}", "yes</s>"),
        ("Human: q\nBot: so", " good</s>"),
    ]
    assert read([GOOD], "data.chat=false") == [("q", "yes</s>"), ("q", "no</s>")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (GOOD | {"rejected": "yes"}, "are the same"),
        (GOOD | {"rejected": " "}, "'rejected' is empty"),
        ({"chosen": "q a", "rejected": "q a b"}, "is empty"),
        ({"chosen": "a", "rejected": "b"}, "has no prompt"),
        ({"chosen": [user("q"), bot("a")], "rejected": [user("r"), bot("b")]}, "different prompts"),
        ({"chosen": [user("q"), bot("a")], "rejected": [user("q"), bot("a")]}, "are the same"),
        ({"prompt": "z", "chosen": [user("q"), bot("a")], "rejected": [user("q"), bot("b")]}, "differs from"),
    ],
)
def test_a_faulty_pair_is_named_by_its_line(read, record, message):
    with pytest.raises(Refusal, match=f"line 2: .*{message}"):
        read([GOOD, record])


def test_no_cut_leaves_two_answers_equal(read, caplog):
    late = {"prompt": "q", "chosen": "0123456789a", "rejected": "0123456789b"}
    early = late | {"rejected": "x123456789"}
    assert read([late, early], "data.chat=false", "data.seq_len=5") == [("q", "01234"), ("q", "x1234")]
    assert "1 record(s) were left out" in caplog.text


@pytest.mark.parametrize(("more", "rate"), [([], 1e-6), (["lora.rank=4"], 2e-5)])
def test_the_recipe_has_a_rate_for_preferences(folder, more, rate):
    request = request_for([*command(folder / "model", folder / "data.jsonl")[:3], *more])
    assert request.config.optimizer.lr == rate


@pytest.mark.parametrize(
    ("objective", "record", "message"),
    [
        ("kto", {"prompt": "q", "completion": "a", "label": "maybe"}, "'label' is 'maybe'"),
        ("reward", GOOD | {"margin": "wide"}, "'margin' is 'wide'"),
    ],
)
def test_a_faulty_label_or_margin_is_named(read, objective, record, message):
    with pytest.raises(Refusal, match=f"line 1: {message}"):
        read([record], f"objective={objective}")


def test_fine_tuning_takes_no_prompt_field_alone_and_no_field_of_a_pair(read):
    for key, message in ("prompt_field", "completion_field is not"), ("chosen_field", "does not apply"):
        with pytest.raises(Refusal, match=message):
            read([GOOD], "objective=causal_lm", f"data.{key}=q")


def test_smoothing_that_a_loss_would_ignore_is_refused(read):
    with pytest.raises(Refusal, match=r"needs objective\.loss=robust"):
        read([GOOD], "objective.label_smoothing=0.1")
