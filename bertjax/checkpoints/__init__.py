"""Run folders with Orbax, and Hugging Face folders."""
