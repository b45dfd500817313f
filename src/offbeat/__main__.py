from offbeat.cli import main

raise SystemExit(main())
