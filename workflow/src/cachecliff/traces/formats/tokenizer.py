"""A model's own tokenizer and chat template, giving the tokens that Transformers gives."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, decoders

from cachecliff.errors import InputError
from cachecliff.files import read_json, sha256_bytes
from cachecliff.traces.chain import RawIds
from cachecliff.traces.formats.messages import MEDIA

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_BATCH_CHARACTERS = 1 << 18
_BATCHES_AHEAD = 8
# Of each of two generations of pieces. One that is used again moves to the newer.
_REMEMBERED_CHARACTERS = 1 << 24
_MEDIA_ID = 1 << 31


class ChatTokenizer:
    def __init__(self, name: str, media_tokens: dict[str, int] | None = None) -> None:
        folder = _folder(name)
        vocabulary, config_file, special_file, template_file = (folder / file for file in FILES)
        try:
            self._tokenizer = Tokenizer.from_file(str(vocabulary))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(
                f"{name}: has no usable tokenizer.json ({error}). Name another tokenizer."
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if self._tokenizer.decoder is None:
            _give_decoder(self._tokenizer)
        config: dict[str, Any] = {}
        for file in filter(Path.exists, (special_file, config_file)):
            if not isinstance(settings := read_json(file), dict):
                raise InputError(f"{file}: must hold a JSON object.")
            config |= {key: value for key, value in settings.items() if value is not None}
        self._special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        sources = (
            template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template", [])
        )
        named = [{"name": "default", "template": sources}] if isinstance(sources, str) else sources
        self._name = name
        self._source = "".join(entry["template"] for entry in named)
        self._templates = {entry["name"]: _compile(entry["template"], name) for entry in named}
        self.prints_date = "strftime_now" in self._source
        self._knows_developer = bool(re.search(r"[\"']developer[\"']", self._source))
        self._cuts = _cuts(self._tokenizer, self._source + "".join(map(str, self._special.values())))
        self._known: dict[str, np.ndarray[Any, np.dtype[np.uint32]]] = {}
        self._older, self._known_characters = self._known.copy(), 0
        # The library encodes a batch on every core and frees the interpreter, so the next can be rendered meanwhile.
        self._encoder = ThreadPoolExecutor(1)
        # How many tokens each image takes, by the first of its ids. One that is not here takes two.
        self.media_tokens = {} if media_tokens is None else media_tokens
        self.sha256 = sha256_bytes(vocabulary.read_bytes() + self._source.encode())

    def render(self, messages: Sequence[Any], variables: dict[str, Any], place: str) -> str:
        template = (variables.get("tools") and self._templates.get("tool_use")) or self._templates.get(
            "default"
        )
        if own := variables.get("chat_template"):
            template = self._templates.get(str(own)) or self._templates.setdefault(
                str(own), _compile(str(own), place)
            )
        if not template:
            raise InputError(
                f"{self._name}: has no chat template. Name the model's chat or instruct version."
            )
        if not self._knows_developer and any(message["role"] == "developer" for message in messages):
            # vLLM then makes one system message of all the instructions.
            opening = [message for message in messages if message["role"] in ("system", "developer")]
            system = {
                "role": "system",
                "content": "\n\n".join(filter(None, (each["content"] for each in opening))),
            }
            messages = [system, *(message for message in messages if message not in opening)]
        continues = variables.get("continue_final_message")
        usual = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        try:
            text = template.render(usual | self._special | variables | {"messages": messages})
            last = messages[-1]["content"].strip() if continues else ""
            return text[: text.rindex(last) + len(last)]
        except Exception as error:  # A template is a program, and can fail in any way.
            # Its complaint may quote the prompt, so only words written in the template itself are repeated.
            cause = str(error) if str(error) and str(error) in self._source else type(error).__name__
            raise InputError(
                f"{place}: the chat template of {self._name} refuses this request ({cause}). Fix the row, "
                "or use the tokenizer of the model that served it."
            ) from None

    def encode(self, texts: Iterable[str]) -> Iterator[RawIds]:
        return map(self.with_media, self.encode_bare(texts))

    def encode_bare(self, texts: Iterable[str]) -> Iterator[RawIds]:
        """The tokens of each text, exactly as if encoded whole. A piece seen before is not encoded again.

        An image takes two ids beyond any vocabulary.
        """
        batch: list[list[str]] = []
        pending: deque[Future[list[RawIds]]] = deque()
        characters = 0
        history, history_pieces = "", [""]
        for text in texts:
            # The next turn of a conversation usually starts as the last did, so only its end needs cutting.
            continues = text.startswith(history) and self._cuts.match(text, len(history))
            known, at = (history_pieces, len(history)) if continues else ([], 0)
            starts = [at, *(marker.start() for marker in self._cuts.finditer(text, at + 1))]
            batch.append(known + [text[start:end] for start, end in pairwise([*starts, len(text)])])
            if len(starts) > 1:
                history, history_pieces = text[: starts[-1]], batch[-1][:-1]
            characters += len(text)
            if characters > _BATCH_CHARACTERS:
                pending.append(self._encoder.submit(self._encode_pieces, batch))
                batch, characters = [], 0
                while pending and (pending[0].done() or len(pending) > _BATCHES_AHEAD):
                    yield from pending.popleft().result()
        pending.append(self._encoder.submit(self._encode_pieces, batch))
        for encoded in pending:
            yield from encoded.result()

    def encode_plain(self, texts: Sequence[str]) -> Iterator[RawIds]:
        """With the tokens that the model adds to a prompt that has no template, such as BOS."""
        for encoding in self._tokenizer.encode_batch_fast(list(map(_valid, texts))):
            yield np.array(encoding.ids, np.uint64)

    def decode(self, tokens: Iterable[int]) -> str:
        ids = [int(token) for token in tokens if token < _MEDIA_ID]
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def media_in(self, tokens: RawIds) -> list[str]:
        """The images in tokens that were encoded `bare`."""
        return list(map(str, tokens[tokens >= _MEDIA_ID][::2].tolist()))

    def with_media(self, tokens: RawIds) -> RawIds:
        if not (self.media_tokens and len(at := np.flatnonzero(tokens >= _MEDIA_ID))):
            return tokens
        repeats = np.ones(len(tokens), np.int64)
        repeats[at[1::2]] = [self.media_tokens.get(media, 2) - 1 for media in self.media_in(tokens)]
        return np.repeat(tokens, repeats)

    def _encode_pieces(self, batch: list[list[str]]) -> list[RawIds]:
        if self._known_characters > _REMEMBERED_CHARACTERS:
            self._older, self._known, self._known_characters = self._known, {}, 0
        wanted = set().union(*batch).difference(self._known)
        self._known_characters += sum(map(len, wanted))
        self._known |= {piece: self._older.pop(piece) for piece in wanted if piece in self._older}
        new = [(piece, MEDIA.match(piece)) for piece in wanted if piece not in self._known]
        texts = [_valid(piece[media.end() :] if media else piece) for piece, media in new]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for (piece, media), encoding in zip(new, encodings, strict=True):
            own = [_MEDIA_ID | int(half, 16) for half in media.groups()] if media else []
            self._known[piece] = np.array(own + encoding.ids, np.uint32)
        return [
            np.concatenate(list(map(self._known.__getitem__, pieces)), dtype=np.uint64) for pieces in batch
        ]


def _give_decoder(tokenizer: Any) -> None:
    """Without a decoder, tokens come back in the vocabulary's spelling and with a space between each two."""
    probe = "it is 12:30"
    for decoder in (decoders.Fuse(), decoders.ByteLevel(), decoders.Metaspace(), None):
        tokenizer.decoder = decoder
        with suppress(Exception):  # A small vocabulary may not hold the probe, and raises nothing narrower.
            if tokenizer.decode(tokenizer.encode(probe, add_special_tokens=False).ids).strip() == probe:
                return


def _valid(text: str) -> str:
    """JSON can hold half of a surrogate pair, which the tokenizer cannot."""
    return text.encode(errors="replace").decode()


def _cuts(tokenizer: Any, template: str) -> re.Pattern[str]:
    """Matches the template's special tokens before which text can be cut without changing its tokens.

    The tokenizer itself splits at added tokens before anything else, and treats what lies between them apart.
    That holds unless a token takes in the space to its left, is matched after normalising, looks at its
    neighbours, or can overlap another.
    """
    added = list(tokenizer.get_added_tokens_decoder().values())

    def overlaps(marker: str, other: str) -> bool:
        inside = marker != other and marker in other
        return inside or any(marker.startswith(other[start:]) for start in range(1, len(other)))

    markers = [
        re.escape(token.content)
        for token in added
        if token.content in template
        and not (token.lstrip or token.normalized or token.content[0].isspace())
        and not any(other.single_word or overlaps(token.content, other.content) for other in added)
    ]
    return re.compile("|".join([*markers, MEDIA.pattern]))


def _folder(name: str) -> Path:
    path = Path(name)
    if path.exists():
        return path if path.is_dir() else path.parent
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(FILES)))
    except Exception as error:  # The hub's errors share no base with those of its HTTP client.
        raise InputError(
            f"{name}: is no folder, and could not be fetched from the model hub ({type(error).__name__}). "
            "Check the name, set HF_TOKEN for a gated model, or name a folder that has its tokenizer.json."
        ) from None


class _Generation(Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's rules, asked once for each type and name: on a long conversation, asking is most of a render."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _compile(source: str, name: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    # Jinja's own tojson escapes HTML and sorts keys, which is not what the model was trained on.
    environment.filters["tojson"] = lambda value, **layout: json.dumps(
        value, **{"ensure_ascii": False} | layout
    )
    # A request brings its own date. This one only serves a template that a request brings.
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime(2025, 1, 1).strftime}
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise InputError(f"{name}: its chat template is not valid Jinja: {error}") from None
