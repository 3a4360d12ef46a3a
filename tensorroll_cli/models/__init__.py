"""What each tensor of a checkpoint is."""
