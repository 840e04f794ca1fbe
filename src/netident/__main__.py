from netident.cli.app import main

raise SystemExit(main())
