"""The devices that the engine runs on."""
