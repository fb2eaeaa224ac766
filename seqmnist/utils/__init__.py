"""Helpers that depend on no other part of the package except `errors`."""
