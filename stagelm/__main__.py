from stagelm.cli import main

main()
