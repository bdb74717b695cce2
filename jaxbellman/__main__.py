from jaxbellman.cli.app import main

main()
