from indoubt.cli import main

raise SystemExit(main())
