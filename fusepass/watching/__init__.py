"""The watch on any code, compiled or not. docs/architecture.md says how its parts fit."""
