"""What every format shares: file lists, byte sources, buffers, threads and the dataset base."""
