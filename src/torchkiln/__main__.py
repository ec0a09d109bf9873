from torchkiln.cli.main import main

main()
