"""What both sides of the sandbox share: the encoding of values, and the frames that carry them."""
