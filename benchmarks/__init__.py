"""esljax beside its peers. Run `python -m benchmarks [word ...]`, or `make bench`."""
