"""The experts of a checkpoint: what its files hold, and how that becomes the layer's arguments."""
