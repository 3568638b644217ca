"""What the compiler writes and the runtime reads: formats, the manifest and the text files."""
