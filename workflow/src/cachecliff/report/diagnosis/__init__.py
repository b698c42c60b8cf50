"""Why prompts miss: the change to make, the terminal's answer and the page."""
