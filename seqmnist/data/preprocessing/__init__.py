"""Fitted transforms, tokenizers and vocabularies that turn records into model inputs."""
