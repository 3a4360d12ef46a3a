"""One file a subcommand: parse, call, display. Each imports the library only when it runs, to keep --help quick."""
