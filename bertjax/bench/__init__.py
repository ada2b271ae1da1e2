"""Times bertjax's real entry points, and then transformers (the "peer") on the same work."""
