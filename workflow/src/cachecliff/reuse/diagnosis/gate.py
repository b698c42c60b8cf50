"""A gate for CI: hold a diagnosis to a least hit rate, and to an earlier diagnosis."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cachecliff import units
from cachecliff.decoding import read_text
from cachecliff.errors import InputError
from cachecliff.reuse.diagnosis.causes import Account
from cachecliff.settings import check, setting

FORMAT, VERSION = "cachecliff.diagnosis", 1
# A break's kind, the part and role of its place, and its group. Positions are left out, since any edit moves them.
_Site = tuple[str, str, str | None, str | None]


@dataclass(frozen=True)
class GateLimits:
    min_hit_rate: float | None = setting(None, units.share, "Exit 1 if the hit rate is lower.", within=(0, 1))
    baseline: Path | None = setting(
        None,
        Path,
        "The --json of an earlier run. Exit 1 if the hit rate has fallen or a new break appears.",
        metavar="F.json",
    )
    max_fall: float = setting(
        0.01, units.share, "How far the hit rate may fall from the baseline's.", within=(0, 1)
    )

    def __post_init__(self) -> None:
        check(self)


@dataclass(frozen=True)
class Baseline:
    path: Path
    hit_rate: float
    gpu_tokens: int
    by: str | None
    holds: str
    # Each break's fault and site.
    breaks: tuple[tuple[int, _Site], ...]

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        text = read_text(path)
        try:
            given = json.loads(text)
            if given["format"] != FORMAT:
                raise ValueError
            if given["version"] > VERSION:
                raise InputError(f"{path}: is a version {given['version']} diagnosis. Upgrade cachecliff.")
            breaks = tuple(
                (each["fault"], (each["kind"], each["place"]["part"], each["place"]["role"], each["group"]))
                for each in given["breaks"]
            )
            if not 0 <= (hit_rate := given["hit_tokens"] / given["prompt_tokens"]) <= 1:
                raise ValueError
            size, holds = (
                int(given["gpu_blocks"] * given["block_tokens"]),
                _holds(given["has_text"], given["has_tokens"]),
            )
            return cls(path, hit_rate, size, given["by"], holds, tuple(dict.fromkeys(breaks)))
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            raise InputError(
                f"{path}: is no diagnosis. Make a baseline with: cachecliff diagnose LOG --json > baseline.json"
            ) from None


@dataclass(frozen=True)
class Gate:
    """`new_breaks` are places in the diagnosis's `breaks`. The report adds `failures`, in words."""

    passed: bool
    min_hit_rate: float | None
    is_below_minimum: bool
    baseline_hit_rate: float | None
    has_fallen: bool
    new_breaks: tuple[int, ...]
    failures: tuple[str, ...] = ()


def judge(account: Account, limits: GateLimits, baseline: Baseline | None) -> Gate | None:
    if limits.min_hit_rate is None and baseline is None:
        return None
    is_low = account.hit_rate < (limits.min_hit_rate or 0)
    has_fallen = baseline is not None and baseline.hit_rate - account.hit_rate > limits.max_fall + 1e-12
    new = _new_breaks(account, baseline) if baseline else ()
    passed = not (is_low or has_fallen or new)
    return Gate(passed, limits.min_hit_rate, is_low, baseline.hit_rate if baseline else None, has_fallen, new)


def _holds(has_text: bool, has_tokens: bool) -> str:
    return "text" if has_text else "token ids" if has_tokens else "no prompts"


def _new_breaks(account: Account, baseline: Baseline) -> tuple[int, ...]:
    size, holds = account.gpu_blocks * account.block_tokens, _holds(account.has_text, account.has_tokens)
    if account.gpu_blocks != baseline.gpu_tokens // account.block_tokens:
        raise InputError(
            f"{baseline.path}: is for a cache of {baseline.gpu_tokens:,} tokens, and this run for {size:,}, so their "
            "hit rates cannot be compared. Leave out the size to use the baseline's, or make a new baseline."
        )
    if holds != baseline.holds:
        raise InputError(
            f"{baseline.path}: is of a log with {baseline.holds}, and this log has {holds}, so their breaks cannot "
            "be compared. Read both alike, with or without --tokenizer, or make a new baseline."
        )

    def by_site(breaks: Iterable[tuple[int, _Site]]) -> dict[object, list[int]]:
        faults: dict[object, list[int]] = defaultdict(list)
        for fault, site in breaks:
            key = site if account.by == baseline.by else site[:3]
            faults[key] += [fault] * (fault not in faults[key])
        return faults

    own = [(each.fault, (each.kind, each.place.part, each.place.role, each.group)) for each in account.breaks]
    known = by_site(baseline.breaks)
    # A second clock beside a known one is new too.
    new = {(site, fault) for site, faults in by_site(own).items() for fault in faults[len(known[site]) :]}
    return tuple(at for at, (fault, site) in enumerate(own) if new & {(site, fault), (site[:3], fault)})
