"""Settings, their validation, llama-server arguments and pasted commands."""
