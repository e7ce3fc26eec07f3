from rankdoctor.cli import main

main()
