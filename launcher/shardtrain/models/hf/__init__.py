"""All that concerns Hugging Face: its files, its tensor names and transformers' models."""
