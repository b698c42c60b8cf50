"""Why prompts miss. `edits` finds where each prompt leaves an earlier one, `breaks` groups those places and
`mending` prices them. `answer` gives every missed token its cause."""
