"""Requests drawn from a scenario's assumed workload.

A request continues a live conversation, chosen at random, with the session's `reuse`. Otherwise a new
conversation takes that one's place, and it starts from a known system prompt with that `reuse`.
"""

from dataclasses import replace

import numpy as np

from cachecliff.closed_form.assumptions import AssumedWorkload
from cachecliff.errors import InputError
from cachecliff.serving.server import Server
from cachecliff.simulator.generated import BLOCK_TOKENS, generated
from cachecliff.simulator.workload import Workload, workload_of
from cachecliff.traces.ragged import Ints

LEAST_REQUESTS = 2000
MAX_BLOCKS = 200_000_000


def _renewed(places: Ints, renews: Ints, count: int) -> Ints:
    """Who is in each drawn place: its first occupant, or the latest draw that renewed it."""
    occupants, seen = list(range(count)), []
    for draw, (place, renew) in enumerate(zip(places.tolist(), renews.tolist(), strict=True)):
        if renew:
            occupants[place] = count + draw
        seen.append(occupants[place])
    return np.array(seen, np.int64)


def _populations(assumed: AssumedWorkload, server: Server) -> tuple[int, int]:
    """The system prompts and live conversations of one replica, as `size` counts their working sets."""
    system, session = assumed.system_prompt, assumed.session
    prompts = conversations = 0.0
    if system:
        prompts = (assumed.requests_per_s or 0) * (system.window_s or 0)
        if system.working_set_bytes:
            prompts = system.working_set_bytes / float(server.kv_bytes(system.tokens))
    if session:
        conversations = session.concurrency or assumed.batch or 0
        if session.working_set_bytes:
            tokens = session.tokens + (system.tokens if system else 0)
            conversations = session.working_set_bytes / float(server.kv_bytes(tokens))
    return max(1, round(prompts)), max(1, round(conversations))


def assumed_workload(
    assumed: AssumedWorkload, server: Server, replicas: int = 1, requests: int | None = None
) -> Workload:
    """The workload is per replica. An uncounted warm-up sends each system prompt and conversation once.

    The draws have a fixed seed. `requests` are those counted: by default three for each conversation.
    """
    system, session, rng = assumed.system_prompt, assumed.session, np.random.default_rng(0)
    prompts, live = (count * replicas for count in _populations(assumed, server))
    if requests is not None and requests < 1:
        raise InputError(f"--requests must be at least 1, not {requests}.")
    clients = (assumed.batch or 0) * replicas
    draws = live + (requests or max(LEAST_REQUESTS, 3 * live, 10 * clients))
    system_tokens = system.tokens if system else 0
    block_tokens = max(BLOCK_TOKENS, server.storage.block_tokens)
    if (draws * assumed.prompt_tokens + prompts * system_tokens) / block_tokens + draws > MAX_BLOCKS:
        raise InputError(
            f"{live:,} conversations and {prompts:,} system prompts need more than {MAX_BLOCKS:,} blocks of "
            "requests to simulate. `cachecliff size` answers in closed form."
        )
    places = np.concatenate((np.arange(live), rng.integers(live, size=draws - live)))
    client = np.arange(draws) % max(clients, 1)
    if clients:
        # A conversation waits for its reply, so each belongs to one client.
        places = client + clients * (places // clients)
        places = np.where(places < live, places, client % live)
    renews = rng.random(draws) >= (session.reuse if session else 0)
    conversations = _renewed(places, renews.astype(np.int64), live)
    opened, conversations = np.unique(conversations, return_inverse=True)
    known = rng.random(len(opened)) < (system.reuse if system else 1)
    systems = _renewed(rng.integers(prompts, size=len(opened)), (~known).astype(np.int64), prompts)

    seeds = prompts if system else 0
    warmup, lengths = seeds + live, np.repeat([system_tokens + 1, assumed.prompt_tokens], [seeds, draws])
    outputs = np.where(np.arange(seeds + draws) < seeds, 1, max(assumed.output_tokens, 1))
    gaps_s = rng.exponential(1 / (assumed.requests_per_s or 1) / replicas, len(lengths))
    # The warm-up misses every time, so it goes slowly enough to leave no backlog.
    cold_s = 2 * np.asarray(server.prefill(lengths[:warmup].astype(float)).total_s) / replicas
    gaps_s[:warmup] = np.maximum(gaps_s[:warmup], cold_s)
    prefixes = (
        (np.concatenate((np.arange(seeds), systems[conversations])), system_tokens),
        (
            np.concatenate((-1 - np.arange(seeds), conversations)),
            system_tokens + (session.tokens if session else 0),
        ),
    )
    workload = generated(lengths, outputs, np.cumsum(gaps_s), None, prefixes, block_tokens)
    if not clients:
        return workload_of(workload.trace, workload.load, warmup=warmup)
    owners = np.concatenate((np.arange(seeds) % clients, client))
    trace = replace(workload.trace, times_ns=None, conversations=owners)
    return workload_of(trace, workload.load, sessions=clients, warmup=warmup)
