"""Hugging Face folders, as the modules that transformers builds from them."""
