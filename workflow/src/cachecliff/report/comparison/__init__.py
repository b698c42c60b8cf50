"""The answer of `compare`, in words and as a page."""
