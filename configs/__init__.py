"""YAML presets, read by `harness.config`."""
