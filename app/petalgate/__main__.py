from petalgate.cli.root import main

main()
