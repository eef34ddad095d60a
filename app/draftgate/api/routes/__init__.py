"""The routes beside the four APIs: those that the gateway answers, and those that it passes on."""
