"""The public readers, each in a file named for it. Knows nothing of codecs or file names."""
