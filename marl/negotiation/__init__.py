"""The team policy: propose, hear the neighbours, revise, commit."""
