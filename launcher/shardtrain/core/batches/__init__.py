"""What passes between the data, a model and a loss. Importing this package does not import torch."""
