from tiercel.cli import main

main()
