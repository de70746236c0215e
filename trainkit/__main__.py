import sys

from trainkit.doors.command import main

if __name__ == "__main__":
    sys.exit(main())
