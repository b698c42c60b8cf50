"""Headroom in words, figures and a page."""
