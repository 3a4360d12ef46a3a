"""A roll container as a transformers model whose weights stay packed."""
