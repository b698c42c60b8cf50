"""The cheapest fleet that holds a latency target: what is on offer, the candidates, and the search."""
