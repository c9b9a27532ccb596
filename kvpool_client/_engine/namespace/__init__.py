"""What the namespaces of every kind of engine are made from."""
