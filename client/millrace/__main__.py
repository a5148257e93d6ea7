from millrace.cli.app import main

main()
