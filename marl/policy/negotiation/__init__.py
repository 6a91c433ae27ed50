"""Propose, hear the neighbours, revise, commit: who could hear whom, what arrives, and what is said."""
