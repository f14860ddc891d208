"""Recording a live program's calls, and reading them back.

The program imports `finding` as it starts. That module and those it imports need only the standard library
until a call is saved, and then torch and safetensors, so the program's Python need not have kernelproof.
"""
