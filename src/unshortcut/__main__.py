from unshortcut.cli.main import main

main()
