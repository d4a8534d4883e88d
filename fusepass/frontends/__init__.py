"""Exported programs and TorchScript, as graphs that the engine can rewrite."""
