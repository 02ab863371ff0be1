"""From a raw cell or column to a typed one."""
