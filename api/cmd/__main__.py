"""`python -m kungfu.cmd` is `kungfu-run`."""

from kungfu.cmd import run

if __name__ == "__main__":
    run()
