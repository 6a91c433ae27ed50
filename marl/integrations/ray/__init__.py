"""`--cluster`: collectors as Ray actors, and a sweep's runs as Ray tasks. No disk need be shared."""
