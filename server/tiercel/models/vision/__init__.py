"""Image input: the processors that prepare images, and the encoder that embeds them."""
