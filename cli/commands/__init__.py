"""A function for each command, beside the code that prints its result. `main` imports only the module that it needs.

A command takes the parsed arguments and `show`, which prints its result. It may return an exit status. What it puts
in `args.context` is printed beside the error, if it fails under `--json`.
"""
