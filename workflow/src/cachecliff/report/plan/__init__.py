"""A plan in words, in the settings that deploy it, and as a figure and a page."""
