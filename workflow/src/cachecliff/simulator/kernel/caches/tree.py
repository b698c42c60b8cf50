"""Radix trees of token sequences, as SGLang's cache and the routers keep them.

A node is a run of tokens, named by a request that has them. Nodes that nobody has locked are evicted whole, leaves
first and least recently used first. A node is in HBM, in host memory, or in both, and those in HBM form the tree's top.
"""

from typing import NamedTuple

import numpy as np

from cachecliff.simulator.kernel.names import logged_id
from cachecliff.simulator.kernel.state import AnySim, Record, Records, Request, Values, records

MAX_NODES = 1 << 24
UNFILED, DEVICE, HOST = range(3)
"""The heap of leaves that a node is in."""


class Node(Record):
    """Node 0 means none, and holds the allocator. The root of tree `t` is node `t + 1`."""

    key: int
    """The name of its first page, by which it is found."""
    stamp: int
    """When it was last used. A use stamps only the deepest node, which hands its stamp up when it is evicted."""
    state: int
    """With recurrent layers: the number of the state that was saved at its end, or 0."""
    mark: int
    """Of the latest walk that has counted it."""
    next_copy: int
    """The node after it in the queue for host memory, or -1 for the last. It is 0 outside that queue."""
    used_s: float
    ready_s: float
    tree: int
    parent: int
    start: int
    end: int
    owner: int
    """A request whose tokens these are."""
    locks: int
    """Its own, and one for each child that has any."""
    children: int
    device_children: int
    chained: int
    """The next node of its bucket, or of the free ones."""
    heap: int
    above: int
    left: int
    right: int
    """With `above` and `left`, its place in a skew heap by `stamp`."""
    on_device: bool
    on_host: bool


class Tree(Record):
    page: int
    """Nodes start and end at multiples of this many tokens."""
    device_tokens: int
    locked_tokens: int
    host_tokens: int
    oldest_device: int
    oldest_host: int
    """The tops of the heaps of leaves."""


class Forest(NamedTuple):
    trees: Records[Tree]
    nodes: Records[Node]
    buckets: Values[int]


def forest_of(trees: int, page: int, nodes: int) -> Forest:
    """The system backs only the nodes that are used. With none left, `insert` adds nothing."""
    count = trees + 4 + min(nodes, MAX_NODES)
    array = records(Node, count)
    array["tree"][1 : trees + 1], array["on_device"][1 : trees + 1] = np.arange(trees), True
    array["on_host"][1 : trees + 1], array["end"][0] = True, trees + 1
    buckets = np.zeros(1 << min(count.bit_length(), 22), np.int32)
    return Forest(records(Tree, trees, page=page), array, buckets)


def _merge(nodes: Records[Node], one: int, other: int, above: int) -> int:
    """Join two heaps, and give the top."""
    top = last = 0
    while one or other:
        if not one or (other and nodes[other].stamp < nodes[one].stamp):
            one, other = other, one
        node = nodes[one]
        node.above = last or above
        if last:
            nodes[last].left = one
        else:
            top = one
        if not other:
            break
        last, one = one, node.right
        node.right = node.left
    return top


def _unfile(forest: Forest, at: int) -> None:
    nodes, node = forest.nodes, forest.nodes[at]
    if node.heap == UNFILED:
        return
    tree, rest = forest.trees[node.tree], _merge(nodes, node.left, node.right, node.above)
    if not node.above and node.heap == DEVICE:
        tree.oldest_device = rest
    elif not node.above:
        tree.oldest_host = rest
    elif nodes[node.above].left == at:
        nodes[node.above].left = rest
    else:
        nodes[node.above].right = rest
    node.heap = UNFILED


def _refile(forest: Forest, at: int) -> None:
    """After a change to the node: put it where eviction will find it, if it can be evicted."""
    _unfile(forest, at)
    node = forest.nodes[at]
    if node.locks or not node.parent or (node.device_children if node.on_device else node.children):
        return
    tree, node.left, node.right = forest.trees[node.tree], 0, 0
    oldest = _merge(forest.nodes, tree.oldest_device if node.on_device else tree.oldest_host, at, 0)
    if node.on_device:
        node.heap, tree.oldest_device = DEVICE, oldest
    else:
        node.heap, tree.oldest_host = HOST, oldest


def touch(forest: Forest, at: int) -> None:
    """Mark the path to the node as used."""
    forest.nodes[0].stamp += 1
    forest.nodes[at].stamp = forest.nodes[0].stamp
    _refile(forest, at)


def _key(sim: AnySim, request: Request, start: int, page: int) -> int:
    """Names the tokens up to the end of a page. Past the log's ids they are the request's own."""
    if start + page > request.named_tokens:
        return -1 - request.index
    return logged_id(sim.ids, request, (start + page - 1) // sim.fleet[0].log_block_tokens)


def _bucket(forest: Forest, tree: int, key: int, start: int) -> int:
    return (int(key) * 40503 + int(start) * 7 + int(tree) * 2654435761) & (len(forest.buckets) - 1)


def _chain(forest: Forest, at: int) -> None:
    node = forest.nodes[at]
    bucket = _bucket(forest, node.tree, node.key, node.start)
    node.chained, forest.buckets[bucket] = forest.buckets[bucket], at


def _unchain(forest: Forest, at: int) -> None:
    nodes, node = forest.nodes, forest.nodes[at]
    bucket = _bucket(forest, node.tree, node.key, node.start)
    before = forest.buckets[bucket]
    if before == at:
        forest.buckets[bucket] = node.chained
        return
    while nodes[before].chained != at:
        before = nodes[before].chained
    nodes[before].chained = node.chained


def descend(sim: AnySim, forest: Forest, at: int, request: Request, limit: int) -> tuple[int, int]:
    """The child in which the request's first `limit` tokens go on, and how far they agree. With none, 0 and 0."""
    nodes, size = forest.nodes, sim.fleet[0].log_block_tokens
    tree, start = nodes[at].tree, nodes[at].end
    page = forest.trees[tree].page
    if start + page > limit or not nodes[at].children:
        return 0, 0
    key = _key(sim, request, start, page)
    child = forest.buckets[_bucket(forest, tree, key, start)]
    while child and (nodes[child].key != key or nodes[child].parent != at):
        child = nodes[child].chained
    if not child:
        return 0, 0
    owner, end = sim.requests[nodes[child].owner], min(nodes[child].end, limit)
    if owner.index != request.index:
        end = min(end, min(request.named_tokens, owner.named_tokens))
        # An id names its whole prefix, so the last block that agrees can be found by halving.
        low, high = (start + page - 1) // size, (end - 1) // size
        middle = high
        while low < high:
            if logged_id(sim.ids, request, middle) == logged_id(sim.ids, owner, middle):
                low = middle
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
        end = min(end, (low + 1) * size)
    return child, end // page * page


def match(sim: AnySim, forest: Forest, tree: int, request: Request, limit: int) -> tuple[int, int]:
    """The last node that the request's first `limit` tokens reach, and how many agree. It changes nothing."""
    at, agreed = tree + 1, 0
    while agreed == forest.nodes[at].end:
        child, end = descend(sim, forest, at, request, limit)
        if not child:
            break
        at, agreed = child, end
    return at, agreed


def _new_node(forest: Forest, parent: int, key: int, end: int, owner: int) -> int:
    nodes = forest.nodes
    at = nodes[0].chained
    if at:
        nodes[0].chained = nodes[at].chained
    elif nodes[0].end < len(nodes):
        at = nodes[0].end
        nodes[0].end += 1
    else:
        return 0
    node = nodes[at]
    node.tree, node.start, node.parent = nodes[parent].tree, nodes[parent].end, parent
    node.key, node.end, node.owner = key, end, owner
    node.locks = node.children = node.device_children = node.stamp = node.state = 0
    node.on_device = node.on_host = False
    node.used_s = node.ready_s = 0.0
    _chain(forest, at)
    return at


def split(sim: AnySim, forest: Forest, at: int, end: int) -> int:
    """The node that ends at `end`, which lies in this one. As in SGLang, the part cut off counts as used."""
    lower = forest.nodes[at]
    if end == lower.end:
        return at
    above = _new_node(forest, lower.parent, lower.key, end, lower.owner)
    if not above:
        return lower.parent
    upper = forest.nodes[above]
    upper.on_device, upper.on_host = lower.on_device, lower.on_host
    upper.used_s, upper.ready_s = lower.used_s, lower.ready_s
    upper.children, upper.device_children, upper.locks = 1, lower.on_device, lower.locks > 0
    _unchain(forest, at)
    lower.parent, lower.start = above, end
    lower.key = _key(sim, sim.requests[lower.owner], end, forest.trees[lower.tree].page)
    _chain(forest, at)
    touch(forest, at)
    return above


def to_device(forest: Forest, at: int) -> None:
    """The node's parent is in HBM already, or will be before the tree is next read."""
    node = forest.nodes[at]
    node.on_device = True
    forest.trees[node.tree].device_tokens += node.end - node.start
    forest.nodes[node.parent].device_children += 1
    _refile(forest, node.parent)
    _refile(forest, at)


def insert(sim: AnySim, forest: Forest, at: int, request: Request, end: int) -> int:
    """Put the request's tokens from node `at` to `end` in HBM, and give the last node."""
    page = forest.trees[forest.nodes[at].tree].page
    end = end // page * page
    while forest.nodes[at].end < end:
        child, agreed = descend(sim, forest, at, request, end)
        if child:
            child = split(sim, forest, child, agreed)
        else:
            child = _new_node(forest, at, _key(sim, request, forest.nodes[at].end, page), end, request.index)
            forest.nodes[at].children += child > 0
        if not child or child == at:
            break
        if not forest.nodes[child].on_device:
            to_device(forest, child)
        at = child
    touch(forest, at)
    return at


def lock(forest: Forest, at: int, change: int, now_s: float) -> None:
    """Add 1 or -1 to the locks on the path to a node in HBM."""
    while forest.nodes[at].parent:
        node = forest.nodes[at]
        node.locks += change
        if node.locks != (change > 0):
            return
        forest.trees[node.tree].locked_tokens += change * (node.end - node.start)
        node.used_s = now_s
        _refile(forest, at)
        at = node.parent


def evict(forest: Forest, at: int) -> None:
    """Take a leaf out of HBM, or one that is not there out of host memory. With no copy left, it is forgotten."""
    nodes, node = forest.nodes, forest.nodes[at]
    tree, parent = forest.trees[node.tree], nodes[node.parent]
    _unfile(forest, at)
    if node.on_device:
        node.on_device = False
        tree.device_tokens -= node.end - node.start
        parent.device_children -= 1
    else:
        node.on_host = False
        tree.host_tokens -= node.end - node.start
    if node.on_host:
        _refile(forest, at)
    else:
        _unchain(forest, at)
        parent.children -= 1
        node.chained, nodes[0].chained = nodes[0].chained, at
    parent.stamp = max(parent.stamp, node.stamp)
    _refile(forest, node.parent)


def trim(forest: Forest, tree: int, tokens: int) -> None:
    """For a tree with no host memory: evict until it holds at most `tokens` beside those that are locked."""
    held = forest.trees[tree]
    while held.device_tokens - held.locked_tokens > tokens and held.oldest_device:
        evict(forest, held.oldest_device)
