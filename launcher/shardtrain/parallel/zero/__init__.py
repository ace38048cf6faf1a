"""The sharded store of weights and gradients."""
