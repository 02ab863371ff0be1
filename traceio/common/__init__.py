"""What all packages share: errors, whole-file writes, the cache folder, compiling, and text for people."""
