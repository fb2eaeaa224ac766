"""Inference with a trained model: prediction, evaluation, streaming and generation."""
