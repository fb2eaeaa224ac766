"""Frequencies, missing dates, seasonality, splits and windows of time series."""
