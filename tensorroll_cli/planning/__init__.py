"""Deciding what each tensor becomes."""
