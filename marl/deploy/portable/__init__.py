"""All that a separate agent does between its network and its radio. It needs only numpy.

`marl.load_agent` gives it a brain in torch, and an exported folder holds a copy of it with a brain in ONNX.
"""
