"""Take images from a user's files to the input of a model's language part."""
