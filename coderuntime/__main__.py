import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first on the path, where a project's `typer.py` would be run.
    if not sys.flags.safe_path:
        del sys.path[0]

    from coderuntime.cli.main import main

    main()
