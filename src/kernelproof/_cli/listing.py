"""kernelproof list"""


def list_builtins() -> None:
    """Show the built-in contracts and kernels."""
    from kernelproof._running.selection import select
    from kernelproof.kernels._registry import BUILTINS

    pairs = select([], []).pairs
    width = max(len(name) for name in (*BUILTINS, *(contract.name for contract, _ in pairs)))
    print("Contracts")
    for contract, kernels in pairs:
        print(f"  {contract.name:{width}}  {contract.summary}\n  {'':{width}}  kernels: {', '.join(kernels)}")
    print("\nKernels")
    for name, kernel in BUILTINS.items():
        print(f"  {name:{width}}  {kernel.summary}")
