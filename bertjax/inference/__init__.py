"""The loaded model, and what it does: generate, score, fill masks, embed and predict."""
