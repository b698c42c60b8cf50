"""What to buy: the size of each tier, and the cheapest fleet."""
