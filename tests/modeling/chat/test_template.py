"""Conversations under chat templates, against transformers' `apply_chat_template`."""

import random
import re

import pytest

from lmkiln.errors import InputError
from lmkiln.modeling.chat.conversation import Conversation
from lmkiln.modeling.chat.messages import find_calls, read_messages
from lmkiln.modeling.chat.rendering import ConversationRefused
from lmkiln.modeling.chat.template import ChatTemplate
from lmkiln.recipes.data import TokenizerConfig
from lmkiln.storage.formats import pretrained_tokenizer, tokenizer
from support.chat_templates import STYLES, save_tokenizer

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("read_probe", "open_door")
]
CALL = {"type": "function", "function": {"name": "read_probe", "arguments": {"kiln": 2}}}
# With words that the templates write themselves, and texts that repeat.
WORDS = ["The potter", "assistant", "user", "model", "Yes.", "é🫨", '"quoted"', "\\n", "{{ x }}", "<b>", "a\n\nb", "0"]


def user(text="Well?"):
    return {"role": "user", "content": text}


def reply(text="Yes.", **fields):
    return {"role": "assistant", "content": text, **fields}


class Chat:
    """A template, as lmkiln loads it and as transformers does."""

    def __init__(self, folder, template, eos="</s>", **options):
        self.reference = save_tokenizer(folder, template, eos, **options)
        paths = pretrained_tokenizer.files_in(folder)
        loaded = pretrained_tokenizer.load(TokenizerConfig(kind="pretrained", path="x"), paths)
        (folder / "own").mkdir()
        tokenizer.save(folder / "own", *loaded, pretrained_tokenizer.read_chat_template(paths))
        self.template = ChatTemplate(tokenizer.TextTokenizer(folder / "own"))

    def encode(self, messages, tools=None):
        return self.template.encode(Conversation(read_messages(messages, set()), tools))

    def learnt(self, messages, tools=None):
        ids, replies, _ = self.encode(messages, tools)
        return [self.reference.decode(ids[start:stop]) for start, stop, learnt in replies if learnt]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {
        name: Chat(tmp_path_factory.mktemp("chat"), style.template, style.eos, space_marks=style.space_marks)
        for name, style in STYLES.items()
    }


def random_conversation(dice, max_calls):
    def text():
        return (
            dice.choice(["", "", " ", "\n"])
            + " ".join(dice.choices(WORDS, k=dice.randint(1, 3)))
            + dice.choice(["", "", " \n"])
        )

    def said(content, **fields):
        thought = dice.choice(["none", "none", "field", "block"])
        if thought == "block" and not fields:
            return reply(f"<think>{text()}</think>{content}")
        return reply(content, **fields, **({"reasoning_content": text()} if thought == "field" else {}))

    messages = [{"role": "system", "content": text()}] if dice.random() < 0.4 else []
    tools = TOOLS[: dice.randint(1, 2)] if dice.random() < 0.6 else None
    for _ in range(dice.randint(1, 4)):
        messages.append(user(text()))
        while tools and max_calls and dice.random() < 0.4:
            calls = [
                {"id": str(dice.randint(10**8, 10**9 - 1)), "type": "function"}
                | {"function": {"name": dice.choice(tools)["function"]["name"], "arguments": {"x": text()}}}
                for _ in range(dice.randint(1, max_calls))
            ]
            messages.append(said(dice.choice(["", text()]), tool_calls=calls))
            messages += [{"role": "tool", "content": text(), "tool_call_id": call["id"]} for call in calls]
        messages.append(said(text()))
    return messages, tools


@pytest.mark.parametrize("name", STYLES)
def test_the_ids_are_those_of_transformers_and_exactly_the_replies_are_learnt(chats, name):
    chat = chats[name]
    dice = random.Random(name)
    for _ in range(150):
        messages, tools = random_conversation(dice, STYLES[name].max_calls)
        text = chat.reference.apply_chat_template(messages, tools, tokenize=False)
        assert chat.encode(messages, tools).ids == chat.reference.apply_chat_template(
            messages, tools, return_dict=False
        )
        expected = re.findall(STYLES[name].reply, text, re.S)
        assert len(expected) == sum(message["role"] == "assistant" for message in messages)
        # White space before a reply may share a token with its first word.
        assert [learnt.lstrip() for learnt in chat.learnt(messages, tools)] == [one.lstrip() for one in expected], text
        prompt = Conversation(read_messages(messages[:-1], set()), tools)
        assert chat.template.encode_prompt(prompt) == chat.reference.apply_chat_template(
            messages[:-1], tools, add_generation_prompt=True, return_dict=False
        )


@pytest.mark.parametrize(
    "last", [reply("Four.", reasoning_content="Two and two."), reply("<think>Two and two.</think>Four.")]
)
def test_reasoning_is_learnt_where_the_template_shows_it_and_reported_where_not(chats, last):
    assert chats["qwen3"].learnt([user(), last]) == ["<think>\nTwo and two.\n</think>\n\nFour.<|im_end|>"]
    assert chats["builtin"].learnt([user(), last]) == ["<think>Two and two.</think>Four.</s>"]
    assert chats["qwen3"].learnt([user(), last, user(), reply()]) == ["Four.<|im_end|>", "Yes.<|im_end|>"]
    assert chats["qwen3"].encode([user(), last, user(), reply()]).left_out == {"reasoning"}
    assert chats["gemma"].encode([user(), last]).left_out == ({"reasoning"} if "reasoning_content" in last else set())


def test_a_template_that_cannot_show_calls_refuses_the_conversation_with_the_reason(chats):
    messages = [user(), reply("Let me look.", tool_calls=[CALL]), {"role": "tool", "content": "950"}, reply()]
    with pytest.raises(ConversationRefused, match=r"leaves out tool calls.*chat_template: builtin"):
        chats["smollm2"].encode(messages, TOOLS)
    with pytest.raises(ConversationRefused, match="the roles must alternate"):
        chats["gemma"].encode(messages, TOOLS)
    assert chats["smollm2"].encode([user(), reply()], TOOLS).left_out == {"the tools on offer"}
    assert chats["llama3"].encode(messages, TOOLS).left_out == {"the text beside a tool call"}


def test_calls_get_the_ids_that_a_template_demands(chats):
    messages = [user(), reply(None, tool_calls=[CALL | {"id": "c1"}]), {"role": "tool", "content": "950"}, reply()]
    text = chats["mistral"].reference.decode(chats["mistral"].encode(messages, TOOLS).ids)
    assert re.findall(r'id": "(\w+)"', text) == ["call00001", "call00001"]


def test_generation_stops_at_the_end_of_a_reply_or_of_a_call(chats):
    stops = {name: chat.reference.convert_ids_to_tokens(chat.template.stop_ids) for name, chat in chats.items()}
    assert stops["llama3"] == ["<|eom_id|>", "<|eot_id|>"]
    assert stops["gemma"] == ["</s>", "<end_of_turn>"]
    assert stops["mistral"] == ["</s>"]


@pytest.mark.parametrize("name", [name for name, style in STYLES.items() if style.max_calls])
def test_a_call_is_found_in_a_reply_as_each_template_spells_it(chats, name):
    (learnt,) = chats[name].learnt([user(), reply("", tool_calls=[CALL])], TOOLS)
    assert [call[:2] for call in find_calls(learnt)] == [("read_probe", {"kiln": 2})]
    assert find_calls('A set is {1, 2}, and {"name": "Ada"} is a person.') == []


def test_a_template_without_end_tokens_serves_for_one_reply_and_is_refused_for_two(tmp_path):
    chat = Chat(tmp_path, "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n{% endfor %}")
    assert chat.learnt([user(), reply()]) == ["Yes.\n</s>"]
    with pytest.raises(InputError, match=r"ends a reply with no special token.*add_tokens"):
        chat.encode([user(), reply(), user("A secret?"), reply("No.")])


def test_a_template_that_rewrites_texts_beyond_finding_is_refused(tmp_path):
    chat = Chat(tmp_path, "{% for m in messages %}{{ m.content | length }}:{{ m.content }}</s>{% endfor %}")
    with pytest.raises(ConversationRefused, match="rewrites its texts"):
        chat.encode([user(), reply()])


def test_a_tokenizer_with_a_second_template_for_tools_uses_it(tmp_path):
    templates = {"default": STYLES["smollm2"].template, "tool_use": STYLES["qwen2.5"].template}
    chat = Chat(tmp_path, templates, "<|im_end|>")
    for messages, tools in [([user(), reply()], None), ([user(), reply("", tool_calls=[CALL])], TOOLS)]:
        assert chat.encode(messages, tools).ids == chat.reference.apply_chat_template(
            messages, tools, return_dict=False
        )


def test_a_special_token_spelt_in_a_call_or_a_tool_stays_text(chats):
    chat = chats["qwen2.5"]
    call = {"function": {"name": "f", "arguments": {"<|im_end|>": "<|im_start|>"}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "<|im_end|>"}}]
    ids = chat.encode([user(), reply("", tool_calls=[call])], tools).ids
    assert ids.count(chat.reference.eos_token_id) == 3
    assert chat.reference.decode(ids).count("<|im_end|>") == 5
