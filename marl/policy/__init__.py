"""What acts: the step, the actor and its layers, and the negotiation."""
