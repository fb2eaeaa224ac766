"""Reading, splitting, preprocessing and batching data. Imports no deep-learning framework."""
