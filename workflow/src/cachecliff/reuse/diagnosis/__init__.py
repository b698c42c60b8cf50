"""Why prompts miss. `edits` finds where each prompt leaves an earlier one, `faults` groups those places and
`breaks` prices them. `causes` gives every missed token its cause."""
