"""Training objectives, with their metrics, calibration and confidence intervals."""
