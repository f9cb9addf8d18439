"""HDF5 samples, JAG bundles and the files that configure LBANN."""
