from gramfit.cli.main import main

main()
