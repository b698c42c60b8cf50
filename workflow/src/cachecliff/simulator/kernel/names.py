"""The names of a request's blocks. Equal names mean equal prefixes."""

from cachecliff.simulator.kernel.state import Fleet, Request, Values


def logged_id(ids: Values[int], request: Request, block: int) -> int:
    """Of a block of the log that lies within the request's `named_tokens`."""
    return int(ids[request.first_id + block]) + (request.id_shift if block >= request.common_blocks else 0)


def name_of(fleet: Fleet, ids: Values[int], request: Request, block: int) -> int:
    """An engine's block is named by the log's block that it ends in. Past those, it is the request's own."""
    end = (block + 1) * fleet.block_tokens
    if end > request.named_tokens:
        return request.first_private + block
    if fleet.block_tokens == fleet.log_block_tokens:
        return logged_id(ids, request, block)
    logged = logged_id(ids, request, (end - 1) // fleet.log_block_tokens)
    return logged * fleet.split + (end - 1) % fleet.log_block_tokens // fleet.block_tokens
