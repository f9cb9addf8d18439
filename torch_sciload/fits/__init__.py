"""FITS images, cutouts and tables."""
