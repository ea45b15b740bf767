"""Collective algorithms, as pure functions that return plans. Start reading at plan.py."""
