"""The three studies. Each has the steps that its rules call, and its claims."""
