"""Seeded request logs with faults planted in them. Without its faults, the same seed gives the mended log."""

import json
import random
import uuid
from datetime import UTC, datetime

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

START_S = 1_760_000_000
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if loop.first and tools %}\n\n# Tools\n<tools>{% for t in tools %}\n{{ t | tojson }}{% endfor %}\n</tools>"
    "{% endif %}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>\n"
    "{% endfor %}<|start|>assistant\n"
)
_letters = random.Random(0)
WORDS = ["".join(_letters.choices("etaoinshrdlucmfwyp", k=_letters.randint(2, 7))) for _ in range(600)]
_ZIPF = [sum(1 / rank for rank in range(1, top + 1)) for top in range(1, len(WORDS) + 1)]


def prose(seed, words):
    return " ".join(random.Random(str(seed)).choices(WORDS, cum_weights=_ZIPF, k=words)) + "."


def tool(name):
    fields = {word: {"type": "string", "description": prose((name, word), 6)} for word in WORDS[20:22]}
    about = {
        "name": name,
        "description": prose(name, 25),
        "parameters": {"type": "object", "properties": fields},
    }
    return {"type": "function", "function": about}


TOOLS = [tool(f"{word}_tool") for word in WORDS[30:36]]


def write_tokenizer(folder, merges):
    """With no merges, a token is a byte, and the tokenizer has no decoder, as one made by hand often has not."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    if merges:
        tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=256 + merges,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|start|>", "<|end|>"] if merges else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        [prose(0, 20_000), *[json.dumps(TOOLS), "system user assistant"] * 20], trainer
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def traffic(style, faults=(), conversations=12, seed=0, app="app", since=0.0, step_s=7.3):
    """Requests in time order. Each fault changes those after the share `since` of them."""
    draw = random.Random(f"{seed} {app}")
    turns = {"chat": 6, "agent": 7}.get(style, 1)
    pending = [
        (number + turn * 3 * draw.uniform(0.9, 1.1), number, turn)
        for number in range(conversations)
        for turn in range(turns)
    ]
    rows = []
    for at, (_, number, turn) in enumerate(sorted(pending)):
        name = seed, app, number
        messages = [{"role": "system", "content": prose(app, 300)}, *STYLES[style](name, turn)]
        row = {"timestamp": START_S + round(at * step_s, 3), "app": app, "messages": messages, "chat": name}
        if style == "agent" or style == "tools":
            row["tools"] = TOOLS
        for fault in faults if at >= since * len(pending) else ():
            fault(row, random.Random(f"{name} {turn} {fault.__name__}"))
        del row["chat"]
        rows.append(row)
    return rows


def _said(role, name, turn, words):
    size = random.Random(f"{name} {turn} {role}").randint(words // 2, words * 3 // 2)
    return {"role": role, "content": prose((name, turn, role), size)}


def _chat(name, turn):
    said = [
        _said(role, name, at, size)
        for at in range(turn + 1)
        for role, size in (("user", 30), ("assistant", 80))
    ]
    return said[:-1]


def _agent(name, turn):
    """Agents read the same few files, each in its own order and for its own task."""
    messages = [_said("user", name, 0, 25)]
    for at in range(turn):
        file = random.Random(f"{name} {at}").randrange(9)
        call = {
            "name": TOOLS[0]["function"]["name"],
            "arguments": json.dumps({"path": WORDS[file], "mode": "read", "why": prose((name, at), 5)}),
        }
        messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
        messages.append({"role": "tool", "content": prose(("file", file), 120)})
    return messages


def _retrieval(pool, question_first=False):
    def messages(name, turn):
        documents = [prose(("document", at), 150) for at in random.Random(str(name)).sample(range(pool), 3)]
        parts = [*documents, _said("user", name, turn, 15)["content"]]
        parts = parts[::-1] if question_first else parts
        return [
            {
                "role": "user",
                "content": "\n\n".join([*parts, "Answer from the documents above, and cite them."]),
            }
        ]

    return messages


def _record(name, turn):
    draw = random.Random(str(name))
    text = f"Order {draw.randrange(10**8)} was placed on 2025-03-{draw.randint(10, 28)} and is now in the warehouse. "
    return [{"role": "user", "content": text + f"Its tracking code is {draw.getrandbits(48):x}. Is it late?"}]


STYLES = {
    "chat": _chat,
    "agent": _agent,
    "question": lambda name, turn: _chat(name, 0),
    "tools": lambda name, turn: _chat(name, 0),
    "fresh documents": _retrieval(10**6),
    "few documents": _retrieval(12),
    "question first": _retrieval(12, question_first=True),
    "a message for each document": lambda name, turn: [
        {"role": "user", "content": part}
        for part in _retrieval(12)(name, turn)[0]["content"].split("\n\n")[:-1]
    ],
    "records": _record,
}


def _insert(row, line, where):
    text = row["messages"][0]["content"]
    at = {"start": 0, "middle": text.index(" ", len(text) // 3), "end": len(text)}[where]
    row["messages"][0]["content"] = f"{text[:at]}{line}\n{text[at:]}"


def clock(layout="%Y-%m-%d %H:%M:%S", where="start"):
    def tell_the_time(row, draw):
        _insert(row, f"Current time: {datetime.fromtimestamp(row['timestamp'], UTC):{layout}}", where)

    return tell_the_time


def request_id(row, draw):
    _insert(row, f"Request: {uuid.UUID(int=draw.getrandbits(128))}", "start")


def session_id(row, draw):
    _insert(row, f"Session {random.Random(str(row['chat'])).getrandbits(48):012x}", "middle")


def user_name(row, draw):
    _insert(row, f"You are speaking with {prose(row['chat'], 3).title()}", "start")


def profile(row, draw):
    _insert(row, prose((row["chat"], "profile"), 160), "start")


def shuffled_tools(row, draw):
    row["tools"] = draw.sample(row["tools"], len(row["tools"]))


def dated_tool(row, draw):
    about = TOOLS[0]["function"] | {"description": f"As of {row['timestamp']:.0f}: {prose(0, 20)}"}
    row["tools"] = [TOOLS[0] | {"function": about}, *TOOLS[1:]]


def chosen_tools(row, draw):
    row["tools"] = [TOOLS[at] for at in sorted(draw.sample(range(len(TOOLS)), 4))]


def _shuffled(value, draw):
    if not isinstance(value, dict):
        return value
    return {key: _shuffled(value[key], draw) for key in draw.sample(list(value), len(value))}


def shuffled_keys(row, draw):
    row["tools"] = [_shuffled(each, draw) for each in row["tools"]]


def settings(shuffle):
    def write_settings(row, draw):
        values = {word: prose(word, 2) for word in WORDS[40:46]}
        _insert(row, json.dumps(_shuffled(values, draw) if shuffle else values), "middle")

    return write_settings


def sliding_window(row, draw):
    row["messages"][1:] = row["messages"][1:][-5:]


def window_after_the_task(row, draw):
    row["messages"][2:] = row["messages"][2:][-6:]


def cleared_results(row, draw):
    for message in [each for each in row["messages"] if each["role"] == "tool"][:-3]:
        message["content"] = "[removed]"


def rewritten_reply(row, draw):
    if len(row["messages"]) > 8:
        row["messages"][2]["content"] = prose((row["chat"], "again"), 80)
