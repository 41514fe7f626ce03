"""The command's entry point. It imports nothing before it can handle Ctrl-C."""


def main() -> None:
    try:
        from bonsai_run.cli.main import run_process

        run_process()
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
