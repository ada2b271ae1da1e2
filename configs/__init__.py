"""The TOML presets, installed as bertjax.configs."""
