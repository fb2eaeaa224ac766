"""The engine-independent model: architecture, initialization, objectives and optimizer."""
