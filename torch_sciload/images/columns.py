"""The columns of the table of images, which has a row of int64 for each file or page.

Each stage adds to the rows. Kernels go through many in one call, so a file costs little Python.
"""

# The key, from a file's header: images that agree on it differ only in size. SEVERAL says that a
# TIFF may have other pages. From OWN_KEY on, each format has columns of its own.
FORMAT, ORIENTATION, FRAMES, SEVERAL, CHANNELS, BITS, OWN_KEY = range(7)
KEY = OWN_KEY + 11

# The rest of the header. START is where to go on reading, and AT where a fault was found. An ODD
# image is left for a more tolerant library. From OWN on, each format has columns of its own.
HEIGHT, WIDTH, START, AT, ODD, OWN = range(KEY, KEY + 6)
SCANNED = OWN + 25

# The file: its place in the batch, its size, the address of its first bytes and how many are held
# there. Only of a TIFF are some not held: the HANDLE gives those.
POSITION, SIZE, HEAD, HELD, HANDLE, MTIME = range(SCANNED, SCANNED + 6)

# The addresses of the samples as they are stored, and of the planes to be made of them.
SAMPLES, TARGET, COLUMNS = range(MTIME + 1, MTIME + 4)
