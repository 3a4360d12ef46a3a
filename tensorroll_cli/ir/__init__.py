"""Ops that name no back end, and their way from a plan to a placed program."""
