"""What is done with a trained model: eval, sample and export."""
