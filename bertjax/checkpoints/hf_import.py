"""An old name."""

from bertjax.checkpoints.hf_weights import HfWeights as HfWeights
