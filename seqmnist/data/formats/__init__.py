"""Parsers that turn files into tables, lines and arrays."""
