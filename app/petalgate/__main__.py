from petalgate.cli import main

main()
