"""What every other folder uses: errors, names, registries, files, the disk cache and results as JSON."""
