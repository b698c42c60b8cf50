"""Sizing in words, figures and a page."""
