from sb.cli import main

main()
