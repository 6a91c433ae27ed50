"""Ready-made runs: each is a preset and a main()."""
