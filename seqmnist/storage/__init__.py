"""The only code that reads or writes a run directory."""
