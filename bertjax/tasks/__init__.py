"""The objectives of pretraining and the kinds of fine-tuning task, each with its head."""
