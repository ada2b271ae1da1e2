"""Scripts that measure bertjax beside its peers. Each runs in a process of its own."""
