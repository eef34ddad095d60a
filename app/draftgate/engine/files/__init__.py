"""Model files: GGUF headers, and the Hugging Face cache."""
