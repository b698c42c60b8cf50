"""The answer of `simulate`: its record, its words and its page."""
