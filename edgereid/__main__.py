"""Entry point of the CLI."""

from edgereid.interrupts import exit_on_interrupt


def run() -> None:
    """Runs the command in `sys.argv`."""
    with exit_on_interrupt():
        from edgereid.cli import main
    main()


if __name__ == "__main__":
    run()
