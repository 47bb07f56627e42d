"""Files, stacks, errors and the machine: plumbing that both sides use."""
