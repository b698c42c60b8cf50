"""What can be bought, and what it costs an hour."""

from dataclasses import dataclass

from cachecliff import units
from cachecliff.errors import InputError
from cachecliff.hardware.specs import Gpu, Tier, find_gpu, tier_fields

# A bare price below this is far more likely a rent with its "/h" left off than the purchase price of a GPU.
LEAST_PURCHASE = 500
HOST_MEMORY = ("ddr", "lpddr")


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


def _per_hour(price: str, amortise_s: float) -> tuple[str, float, bool]:
    """A price without its period, the share of it that an hour costs, and whether it is a rent."""
    rest, slash, period = price.lower().replace(" per ", "/").rpartition("/")
    if slash and (period_s := units.period_s(period)):
        return price[: len(rest)], 3600 / period_s, True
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
