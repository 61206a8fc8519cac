"""The one loop: devices and ranks, the engine, the frozen path, and what a phase needs around it."""
