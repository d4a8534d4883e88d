"""On the PYTHONPATH of child processes. It imports only the standard library until torch loads."""
