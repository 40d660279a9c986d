from raggedmm.cli import main

raise SystemExit(main())
