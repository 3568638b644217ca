from infc.cli import main

main()
