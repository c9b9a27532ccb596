"""Works out an engine's namespaces, which decide whose blocks it may share."""
