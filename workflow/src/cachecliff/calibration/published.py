"""The published closed loops in resources/serving/: how each row is read, and which rows are set aside."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cachecliff.calibration.loads import REQUESTS_PER_CLIENT, LoadRun, drawn_lengths
from cachecliff.documents import Row, read_table
from cachecliff.errors import InputError
from cachecliff.hardware.specs import find_gpu
from cachecliff.serving.server import Server, build_server
from cachecliff.simulator import Deployment
from cachecliff.simulator.layout import layout_of

SHORTEST_SHARE = 0.8
"""InferenceX, the source of most rows, draws each length from 80 to 100% of the stated one."""

REPEAT, LAYOUT, SWEEP = "repeat", "layout", "sweep"
RULES = (REPEAT, LAYOUT, SWEEP)
"""A row is set aside if it repeats an earlier row's times, if its columns disagree on the number of GPUs, or if
it is from the sweep whose lengths are round thousands, which behaves as no closed loop of a tuned server does."""


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    """`set_aside` names one of the `RULES`, or is empty."""

    load: LoadRun
    line: int
    engine: str
    longest_tokens: tuple[int, int]
    set_aside: str

    @property
    def request(self) -> tuple[object, ...]:
        """Equal for rows that one simulation answers."""
        return self.load.server.title, self.longest_tokens, self.load.concurrency


@cache
def _server(model: str, gpu: str, dtype: str, tp: int, dp: int) -> Server:
    """The table gives no KV type. The rows' capacities fit FP8 for quantised Llama and on Blackwell."""
    narrow = dtype in ("fp8", "fp4") and ("Llama" in model or find_gpu(gpu).generation == "blackwell")
    server = build_server(model, gpu, tp, dtype, "fp8" if narrow else "bf16", dp=dp)
    layout_of(Deployment(server), None)  # Refuses a server with no room for KV.
    return server


def _layout(row: Row) -> tuple[int, int, bool]:
    """The tp, the dp and whether the columns agree. Where they do not, the table has multiplied two of them."""
    tp, moe_tp, moe_ep = (int(row.number(column)) for column in ("tp", "moe_tp_size", "moe_ep_size"))
    if (dp := int(row.cells["attention_dp_size"] or 1)) > 1:
        return 1, dp, False
    if min(moe_tp, moe_ep) > 1:
        return moe_tp, 1, False
    return max(tp, moe_tp, moe_ep), 1, moe_tp * moe_ep <= tp


def read_closed_loops(path: Path) -> tuple[list[ClosedLoop], int]:
    """The rows, and the number of others that state no concurrency or whose server cannot be built."""
    loops, unusable, seen = [], 0, set()
    for row in read_table(path, ("engine", "model", "gpu", "concurrency", "ttft_ms", "tpot_ms")):
        model, (tp, dp, agreed) = row.text("model"), _layout(row)
        longest = int(row.number("input_tokens")), int(row.number("output_tokens"))
        try:
            clients = int(row.number("concurrency"))
            server = _server(model, row.text("gpu"), row.cells["dtype"] or "bf16", tp, dp)
        except InputError:
            unusable += 1
            continue
        times = row.number("ttft_ms") / 1e3, row.number("tpot_ms") / 1e3
        lengths = drawn_lengths(longest, REQUESTS_PER_CLIENT * clients, SHORTEST_SHARE)
        key = (server.title, longest, clients, round(times[0], 3), round(times[1], 4))
        broken = {REPEAT: key in seen, LAYOUT: not agreed, SWEEP: longest[0] % 1000 == 0}
        seen.add(key)
        load = LoadRun(server, f"{path.name}, line {row.line}", lengths[0], lengths[1], *times, clients)
        rule = next((rule for rule in RULES if broken[rule]), "")
        loops.append(ClosedLoop(load, row.line, row.text("engine"), longest, rule))
    return loops, unusable
