"""Opens an export in the runtime of its format."""


def opened(path, kind, tf):
    """The export as a function of its named inputs, and their dtypes and shapes."""
    if kind == "onnx":
        from onnxruntime import InferenceSession

        session = InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        inputs = {part.name: part.shape for part in session.get_inputs()}
        return lambda feed: dict(zip(names, session.run(None, feed), strict=True)), inputs
    if kind == "litert":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(str(path)).get_signature_runner()
        return lambda feed: runner(**feed), {name: part["shape"] for name, part in runner.get_input_details().items()}
    model = tf.saved_model.load(str(path))
    inputs = {
        name: part.shape for name, part in model.signatures["serving_default"].structured_input_signature[1].items()
    }
    return lambda feed: model.signatures["serving_default"](**feed), inputs
