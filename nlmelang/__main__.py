from nlmelang.cli import main

main(prog_name="nlmelang")
