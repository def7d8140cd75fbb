"""The commands of an operator: to watch a mesh, steer it, check a machine, and write deployment files."""
