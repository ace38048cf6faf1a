"""Reading, drawing and naming a transformers model's weights."""
