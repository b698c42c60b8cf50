"""What a buyer asks: the GPUs and tiers on offer with their prices, what to try, and the target."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cachecliff import settings, units
from cachecliff.errors import InputError, unknown_name
from cachecliff.hardware.specs import Gpu, Tier, find_gpu, tier_fields
from cachecliff.models.dtypes import kv_dtype_named
from cachecliff.planning.fleet.fleets import BoughtTier
from cachecliff.planning.goal import Goal
from cachecliff.serving.server import MAX_GPUS
from cachecliff.settings import Keys, count, number, setting, switch, word
from cachecliff.simulator.spec import SERVERS, Load

# A bare price below this is far more likely a rent with its "/h" left off than the purchase price of a GPU.
LEAST_PURCHASE = 500
USUAL_MAX_GPUS = 256
HOST_MEMORY = ("ddr", "lpddr")
MOST_OFFERS = {"--gpu": 16, "--tier": 3}
SEARCHED = (
    *("gpu", "tp", "dp", "kv_dtype", "replicas", "routing", "tiers", "max_num_batched_tokens"),
    *("prefill_replicas", "prefill_gpu", "prefill_tp", "prefill_dp", "gpu_blocks", "step_time"),
)
"""The settings of `simulate` that the search chooses, or that would make no sense across GPUs."""


@dataclass(frozen=True)
class GpuOffer:
    name: str
    gpu: Gpu
    cost_per_hour: float


@dataclass(frozen=True)
class TierOffer:
    """`tier` has the largest capacity on offer. `figures` are its other keys, as they were typed."""

    tier: Tier
    figures: tuple[str, ...]
    cost_per_byte_hour: float
    sharings: tuple[bool, ...]
    """False is one tier for each replica, and True is one for the whole fleet."""

    def typed(self, bought: BoughtTier) -> str:
        """As `simulate` takes it."""
        size = f"{bought.kind}={units.typed_bytes(bought.capacity_bytes)}"
        return ",".join([size, *self.figures, *["shared"] * bought.shared])


def _per_hour(price: str, amortise_s: float) -> tuple[str, float, bool]:
    """A price without its period, the share of it that an hour costs, and whether it is a rent."""
    rest, slash, period = re.sub(r"(?i)\s+per\s+", "/", price).rpartition("/")
    if slash and (period_s := units.period_s(period)):
        return rest, 3600 / period_s, True
    return price, 3600 / amortise_s, False


def gpu_offer(text: str, amortise_s: float) -> GpuOffer:
    """`h100=2.50/h` is a rent for one GPU, and `h100=28000` its purchase price."""
    name, equals, price = (part.strip() for part in text.rpartition("="))
    if not equals or not name:
        raise InputError(f"--gpu {text}: give the price of one GPU too, like h100=2.50/h or h100=28000.")
    amount, share, rented = _per_hour(price, amortise_s)
    money = units.money(amount)
    if not money or (not rented and money < LEAST_PURCHASE):
        raise InputError(
            f"--gpu {text}: that is too little to buy a GPU. Write a rent with its period, like {name}=2.50/h."
        )
    return GpuOffer(name, find_gpu(name), money * share)


def tier_offer(text: str, amortise_s: float) -> TierOffer:
    """`ddr=2TB,price=4/GB` is a purchase, and `price=0.08/GB/month` a rent."""
    parts = [part.strip() for part in text.split(",")]
    local = any(part.lower() == "local" for part in parts)
    fields = tier_fields(",".join(part for part in parts if part.lower() != "local"))
    if "price" not in fields:
        raise InputError(f"--tier {text}: give its price too, like price=4/GB or price=0.08/GB/month.")
    price, share, _ = _per_hour(fields.pop("price"), amortise_s)
    tier = Tier.parse(fields | {"price": price}, f"--tier {text}")
    if local and tier.shared:
        raise InputError(f"--tier {text}: write local or shared, or neither to have both tried.")
    # Host memory is shared only through a network that the buyer would have to name.
    either = "shared" not in fields and not local and tier.kind not in HOST_MEMORY
    figures = [f"{key}={value}" for key, value in fields.items() if key not in ("kind", "capacity", "shared")]
    cost = (tier.price_per_byte or 0) * share
    return TierOffer(tier, tuple(figures), cost, (False, True) if either else (tier.shared,))


def listed(value: Any) -> Any:
    """One value stands for a list of one, and `{"h100": "2.5/h"}` for `["h100=2.5/h"]`."""
    if isinstance(value, Mapping):
        return [f"{name}={price}" for name, price in value.items()]
    return [value] if isinstance(value, str | int) else value


def _several(parse: Callable[[Any], Any], help: str, **more: Any) -> Any:
    return setting(
        (), lambda values: tuple(dict.fromkeys(map(parse, listed(values)))), help, repeated=True, **more
    )


@dataclass(frozen=True)
class Market:
    """What can be bought, and which of its arrangements to try."""

    gpus: tuple[str, ...] = _several(
        str,
        "A GPU on offer, with the price of one: h100=2.50/h to rent, or h100=28000 to buy. Repeat as needed.",
        flag="--gpu",
        metavar="NAME=PRICE",
    )
    tiers: tuple[str, ...] = _several(
        str,
        "A tier on offer, fastest first: ddr=1TB,price=4/GB, or nvme=8TB,price=0.08/GB/month,shared. Repeat as needed.",
        flag="--tier",
        metavar="KIND=MOST,price=P",
    )
    amortise: float = setting(
        3 * 365 * 86400.0,
        units.long_duration_s,
        "Spread purchases over this time. [default: 3 years]",
        metavar="TIME",
    )
    tp: tuple[int, ...] = _several(
        count, "Try only these tensor-parallel sizes. Repeat as needed.", metavar="N"
    )
    dp: tuple[int, ...] = _several(
        count, "Try only these data-parallel sizes. Repeat as needed.", metavar="N"
    )
    kv_dtype: tuple[str, ...] = _several(
        kv_dtype_named,
        "A KV type that you accept. Repeat as needed. [default: the checkpoint's]",
        metavar="TYPE",
    )
    routing: tuple[str, ...] = _several(word, "Try only these routers of `simulate`. Repeat as needed.")
    max_num_batched_tokens: tuple[int, ...] = _several(
        count, "Try only these token budgets for a step. Repeat as needed.", metavar="N"
    )
    split_prefill: bool = setting(True, switch, "Whether to try prefill on servers of its own.")
    max_gpus: int | None = setting(
        None,
        count,
        f"The largest fleet to try. [default: {USUAL_MAX_GPUS}, or up to {MAX_GPUS} for a large load]",
        within=(1, MAX_GPUS),
    )
    drop_past_context: bool = setting(False, switch, "Plan without the requests that pass the context.")
    effort: float = setting(
        1.0, number, "Give the search of a long log X times the simulations.", within=(0.01, 1e6)
    )

    def __post_init__(self) -> None:
        """Before a long log is read."""
        settings.check(self)
        if not self.gpus:
            raise InputError("give a GPU on offer with its price, like --gpu h100=2.50/h.")
        kinds = [tier_offer(text, self.amortise).tier.kind for text in self.tiers]
        gpus = [gpu_offer(text, self.amortise).name for text in self.gpus]
        for flag, names in (("--gpu", gpus), ("--tier", kinds)):
            if twice := {name for name in names if names.count(name) > 1}:
                raise InputError(f"{flag} names {min(twice)} twice. Give each once.")
            if len(names) > MOST_OFFERS[flag]:
                raise InputError(f"{flag} is given {len(names)} times. Give at most {MOST_OFFERS[flag]}.")

    @cached_property
    def gpu_offers(self) -> dict[str, GpuOffer]:
        return {offer.name: offer for offer in (gpu_offer(text, self.amortise) for text in self.gpus)}

    @cached_property
    def tier_offers(self) -> dict[str, TierOffer]:
        """Memory is never put below a disk, in whatever order the two were typed."""
        offers = sorted(
            (tier_offer(text, self.amortise) for text in self.tiers), key=lambda o: o.tier.kind == "storage"
        )
        return {offer.tier.kind: offer for offer in offers}


@dataclass(frozen=True)
class Question:
    market: Market
    goal: Goal
    load: Load
    fixed: Keys
    """The settings of `simulate` that every fleet has, and those of the load, as they were typed."""
    log: tuple[str, ...] = ("LOG",)
    """The log's files and the flags that read them, for the commands in the answer."""

    @classmethod
    def of(cls, keys: Keys) -> "Question":
        fixed = [key for key in settings.settings_of(*SERVERS, Load) if key not in SEARCHED]
        known = [*settings.settings_of(Market, Goal), *fixed]
        for key in sorted(keys.keys() - set(known), key=str):
            raise unknown_name("setting", str(key), known)
        for key in ("model", "target_p99"):
            if keys.get(key) is None:
                raise InputError(f"a plan needs --{key.replace('_', '-')}.")
        given = {key: keys[key] for key in fixed if keys.get(key) is not None}
        return cls(
            settings.build(Market, keys), settings.build(Goal, keys), settings.build(Load, keys), given
        )
