"""Times bertjax's real entry points, and then transformers on the same work."""
