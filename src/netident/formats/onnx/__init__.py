"""Reading and writing ONNX. Importing these modules imports the `onnx` library."""
