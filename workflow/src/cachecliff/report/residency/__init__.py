"""The L2 results in words and figures."""
