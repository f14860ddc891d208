from kernelproof._cli import main

main()
