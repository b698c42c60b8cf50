import json
import shutil
from datetime import datetime
from itertools import accumulate

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from cachecliff import InputError, convert, headroom, read_trace
from cachecliff.traces.formats.tokenizer import FILES, ChatTokenizer
from traces.logs import blocks_of, content_of, write

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<e>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL_TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
    {% for tool in tools %}{{ tool | tojson }}{{ tool.function | tojson(indent=2) }}{% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
<|im_start|>{{ message.role }}
    {% generation %}{{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{{ '' if enable_thinking else ' no' }}{% endif %}"""


def letters(folder, template=TEMPLATE, added=("<s>", "<e>"), metaspace=False):
    """A tokenizer with a token for each character, so that counts can be worked out by eye."""
    vocabulary = {
        char: index
        for index, char in enumerate(["?", "▁", "\n", *map(chr, range(32, 63)), *map(chr, range(64, 127))])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    if metaspace:
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) if isinstance(token, str) else token for token in added]
    )
    write(folder / "tokenizer.json", tokenizer.to_str())
    write(folder / "tokenizer_config.json", json.dumps({"chat_template": template} if template else {}))
    return str(folder)


@pytest.fixture
def read(tmp_path):
    def call(log, template=TEMPLATE, **options):
        options = {"tokenizer": letters(tmp_path / "model", template), "block_tokens": 4} | options
        return read_trace(write(tmp_path / "log", log), **options)

    return call


def from_hub(name, missing):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=list(FILES))
    except Exception as error:
        return missing(f"needs the tokenizer of {name} from the model hub: {error}")


@pytest.fixture(scope="module")
def chat_model(soak, unavailable, tmp_path_factory):
    """GPT-2's tokenizer with chat markers, or in a soak a real chat model's, which some hub mirrors lack."""
    if soak:
        return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", pytest.skip)
    tokenizer = Tokenizer.from_file(f"{from_hub('openai-community/gpt2', unavailable)}/tokenizer.json")
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    folder = tmp_path_factory.mktemp("chat-model")
    config = {"chat_template": CHATML, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    write(folder / "tokenizer.json", tokenizer.to_str())
    write(folder / "tokenizer_config.json", json.dumps(config))
    return str(folder)


def theirs(folder):
    from transformers import PreTrainedTokenizerFast

    # Transformers 5's AutoTokenizer rebuilds SmolLM2's tokenizer as GPT-2's and loses its rule for digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return lambda messages, **more: tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **more
    )


def say(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def test_real_conversations_get_the_tokens_that_transformers_gives(real_file, chat_model, tmp_path):
    path, apply = real_file("wildchat/first_100.jsonl"), theirs(chat_model)
    chats = [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]
    histories = [
        (chat["model"], chat["conversation"][:at])
        for chat in chats
        for at, message in enumerate(chat["conversation"])
        if message["role"] == "assistant"
    ]
    expected = [apply(messages) for _, messages in histories]
    ours = ChatTokenizer(chat_model)
    tokens = ours.encode(ours.render(messages, {}, "") for _, messages in histories)
    # Only the count is asserted, so that a failure prints nobody's words.
    assert sum(got.tolist() == want for got, want in zip(tokens, expected, strict=True)) == 189
    log = [{"model": model, "input_ids": ids} for (model, _), ids in zip(histories, expected, strict=True)]
    from_text = read_trace(path, tokenizer=chat_model, block_tokens=1).in_file_order()
    assert blocks_of(from_text) == blocks_of(read_trace(write(tmp_path / "ids", log), block_tokens=1))


@pytest.mark.parametrize("template", [None, TOOL_TEMPLATE], ids=["own template", "template with tools"])
def test_a_request_with_tools_gets_the_tokens_that_transformers_gives(
    chat_model, template, tmp_path, monkeypatch
):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    if template:
        write(folder / "chat_template.jinja", template)
    tools = [{"type": "function", "function": {"name": "weather", "description": "°C <now> & 'later'"}}]

    def messages(question, arguments):
        calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "content": "12 <|im_end|>"},
        ]

    expected = theirs(folder)(messages("Zürich?\nBern?", {"z": 1, "a": 2}), tools=tools, enable_thinking=True)
    parts = [{"type": "text", "text": text} for text in ("Zürich?", "Bern?")]
    body = {"messages": messages(parts, '{"z":1,"a":2}'), "tools": tools}
    log = write(tmp_path / "log", [{"body": body | {"chat_template_kwargs": {"enable_thinking": True}}}])
    seen, encode = [], ChatTokenizer.encode_bare
    monkeypatch.setattr(
        ChatTokenizer, "encode_bare", lambda *a: (seen.append(t.tolist()) or t for t in encode(*a))
    )
    assert read_trace(log, tokenizer=str(folder)).prompt_tokens.tolist() == [len(expected)]
    assert seen == [expected]


ADDED = st.builds(
    AddedToken,
    st.sampled_from(["<s>", "<e>", "<s>a", "a<", "<s", "><", "aa", " ", "\n"]),
    **dict.fromkeys(("lstrip", "rstrip", "normalized"), st.sampled_from([False, False, False, True])),
    single_word=st.sampled_from([False] * 9 + [True]),
)
TEXT = st.lists(st.sampled_from(["<s>", "<e>", "<S>", "a", " ", "\n", "<", ">"]), max_size=12).map("".join)


@settings(max_examples=300)
@given(st.lists(ADDED, max_size=3, unique_by=str), st.booleans(), st.lists(TEXT, min_size=4, max_size=8))
def test_encoding_in_pieces_equals_encoding_whole(tmp_path_factory, added, metaspace, texts):
    folder = letters(tmp_path_factory.getbasetemp() / "odd", "<s>a<e>aa< ><\n", added, metaspace)
    texts = [*texts, *accumulate(texts)]
    whole = Tokenizer.from_file(f"{folder}/tokenizer.json")
    assert [ids.tolist() for ids in ChatTokenizer(folder).encode(texts)] == [
        whole.encode(t).ids for t in texts
    ]


def test_history_is_not_tokenised_again(read, monkeypatch):
    from cachecliff.traces.formats import tokenizer

    encoded = []
    monkeypatch.setattr(tokenizer, "_valid", lambda text: encoded.append(len(text)) or text)
    texts = [f"{turn:0100}" for turn in range(120)]
    trace = read([{"conversation": say(*texts)}])
    assert trace.prompt_tokens.sum() > 30 * 120 * 100
    assert 120 * 100 < sum(encoded) < 2 * 120 * 100


def test_a_template_that_rewrites_history_is_followed(read):
    last_only = "{% for m in messages %}<s>{{ m.content if loop.last else 'xxx' }}{% endfor %}"
    assert blocks_of(read([{"conversation": say("aaa", "b", "ccc", "d")}], last_only)) == [[0], [1, 2, 3]]


def test_the_three_chat_formats_agree(read):
    texts = ["hello", "hi there", "and then", "that is all"]
    requests = read([{"messages": say(*texts[:1])}, {"body": {"messages": say(*texts[:3])}}])
    wildchat = read([{"conversation": say(*texts)}])
    turns = [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]
    sharegpt = read(json.dumps([{"conversations": turns}], indent=1))
    assert [trace.format for trace in (requests, wildchat, sharegpt)] == ["openai", "wildchat", "sharegpt"]
    assert content_of(wildchat) == content_of(sharegpt)
    assert blocks_of(requests) == blocks_of(wildchat)
    assert wildchat.prompt_tokens.tolist() == [23, 58]
    assert wildchat.output_tokens.tolist() == [9, 12]
    assert any("one conversation after another" in note for note in headroom(sharegpt).assumptions)


def test_a_reply_is_cached_on_request(read):
    log = [{"conversation": say("hello", "hi there", "and then", "that is all")}]
    assert headroom(read(log)).engine.gpu_hit_tokens == 23 // 4 * 4
    assert headroom(read(log, cache_generated=True)).engine.gpu_hit_tokens == (23 + 8) // 4 * 4


def test_wildchat_parquet_is_timed_by_reply_and_its_hash_names_nothing(read, tmp_path):
    def chat(*minutes):
        stamps = [stamp for minute in minutes for stamp in (None, datetime(2024, 3, 1, 9, minute))]
        messages = [m | {"timestamp": stamp} for m, stamp in zip(say(*"abcd"), stamps, strict=True)]
        return {"conversation_hash": "same", "timestamp": stamps[-1], "conversation": messages}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat(0, 5), chat(2, 3)]), tmp_path / "chats")
    trace = read((tmp_path / "chats").read_bytes())
    assert trace.times_s.tolist() == [0, 120, 180, 300]
    first, second, third, fourth = trace.conversations
    assert first == fourth != second == third


def test_what_makes_no_request_is_counted(read):
    chats = [say("a"), say("a", "b")[1:] + say("c", "d")]
    notes = " ".join(read([{"conversation": chat} for chat in chats]).assumptions)
    assert "no reply, and so no request: 1." in notes
    assert "no prompt and so are no request: 1." in notes


def test_different_images_and_system_fields_do_not_match(read):
    def last_blocks(rows):
        return [blocks[-1] for blocks in blocks_of(read(rows))]

    images = last_blocks([{"messages": say([{"type": "image_url", "image_url": url}])} for url in "aba"])
    systems = last_blocks([{"system": text, "messages": say("\ud83d")} for text in "aba"])
    for first, other, again in (images, systems):
        assert first == again != other


@pytest.mark.parametrize("name", ["system", "system_prompt", "instructions"])
def test_a_system_text_is_never_dropped(read, name):
    whole = content_of(read([{"messages": [{"role": "system", "content": "rules"}, *say("hi")]}]))
    assert content_of(read([{name: "rules", "messages": say("hi")}])) == whole
    assert content_of(read([{"request": {name: "rules", "messages": say("hi")}}])) == whole
    assert blocks_of(read([{name: "rules.", "prompt": text} for text in ("abcd", "efgh")])) == [
        [0, 1, 2],
        [0, 1, 3],
    ]


def test_plain_prompts(read):
    assert blocks_of(read('prompt,note\n"abcd\nefg",x\nabcdz,y\n')) == [[0, 1], [0]]


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (say("SECRET"), "{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        (say("SECRET"), "{{ raise_exception('Bad: ' + messages[0].content) }}", "line 1: .*TemplateError"),
        (say("SECRET"), "{{ messages.__class__.__mro__ }}", "SecurityError"),
        (say("SECRET"), "{{ messages.append(1) }}", "SecurityError"),
        (say("SECRET"), "{% if %}", "not valid Jinja"),
        (say("SECRET"), None, "has no chat template"),
        ([{"content": "SECRET"}], TEMPLATE, "line 1: a message's role is missing"),
        ([{"role": "user", "words": "SECRET"}], TEMPLATE, "line 1: a message's content"),
        (["SECRET"], TEMPLATE, "line 1: messages is a list but"),
        ([], TEMPLATE, "at least one message"),
    ],
)
def test_refusals_quote_no_prompt(read, messages, template, message):
    with pytest.raises(InputError, match=message) as refusal:
        read([{"messages": messages}], template)
    assert "SECRET" not in str(refusal.value)


def test_a_tokenizer_that_is_not_there_is_refused(read, tmp_path):
    log = [{"messages": say("a")}]
    with pytest.raises(InputError, match=r"no usable tokenizer\.json"):
        read(log, tokenizer=str(tmp_path))
    with pytest.raises(InputError, match="is no folder"):
        read(log, tokenizer=str(tmp_path / "not/a/model"))


def test_a_converted_text_log_keeps_its_answer_and_no_words(read, tmp_path):
    import numpy as np

    log = [
        {"model": "SECRET", "conversation": say("SECRET " * n, "SECRET", "SECRET", "SECRET")} for n in (3, 4)
    ]
    for generated in (False, True):
        expected = headroom(read(log, cache_generated=generated))
        out = tmp_path / "out"
        convert(
            tmp_path / "log", out, tokenizer=str(tmp_path / "model"), block_tokens=4, cache_generated=True
        )
        answer = headroom(read_trace(out, cache_generated=generated))
        assert (answer.flat, answer.engine) == (expected.flat, expected.engine)
    stored = b"".join(array.tobytes() for array in np.load(out).values())
    assert b"SECRET" not in stored
    assert str(tmp_path).encode() not in stored
