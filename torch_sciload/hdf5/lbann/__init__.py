"""The files that LBANN trains from: sample lists, prototext configs and YAML schemas."""
