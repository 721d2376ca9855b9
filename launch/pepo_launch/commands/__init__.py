"""One module per `pepo` command, each with `main(argv) -> exit status`."""
