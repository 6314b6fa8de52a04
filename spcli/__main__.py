from spcli.cli.main import main

main()
