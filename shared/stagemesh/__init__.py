"""The core of Stagemesh: messages, graph, bus, worker runtime and command line."""
