"""Made-up prompts, for measuring where there is no traffic to replay."""
