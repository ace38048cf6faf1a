"""What each layer's settings are made of: checked types, and targets to call."""
