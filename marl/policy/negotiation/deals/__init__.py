"""Deals: a chair proposes a joint action and payments, which bind if every party accepts."""
